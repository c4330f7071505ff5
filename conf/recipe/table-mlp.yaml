# @package _global_
# Like the portfolio's first config, but wider and for longer, since it stands alone.
data:
  batch_size: 64

model:
  hidden: [192, 192, 192]
  activation: gelu
  dropout: 0.1
  init_scale: 0.5
  scaling: robust
  embedding: piecewise
  embedding_size: 32
  max_embedded: 512
  frequency_scale: 0.3
  learn_scale: true
  bounded: true

trainer:
  max_epochs: 100
  patience: 30
