# @package _global_
# An MLP for an encoder's features, which are many for their rows, and so want much dropout.
defaults:
  - override /optim: adamw_heads

model:
  name: mlp
  dropout: 0.5
  input_dropout: 0.3
