# @package _global_
defaults:
  - override /optim: adamw

data:
  name: images
  standardize: true

trainer:
  max_epochs: 100
  patience: 10
