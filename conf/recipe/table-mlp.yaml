# @package _global_
# The portfolio's first config, but wider and for longer, since it stands alone.
data:
  batch_size: 64

model:
  hidden: [192, 192, 192]
  activation: gelu
  dropout: 0.15
  init_scale: 1.0
  scaling: robust
  embedding: piecewise
  embedding_size: 16
  max_embedded: 512
  frequency_scale: 0.3
  learn_scale: true
  bounded: true

trainer:
  max_epochs: 100
