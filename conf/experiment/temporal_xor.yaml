# @package _global_
# Elman (1990): a recurrent network guesses the next bit of a stream in which every third bit is an XOR.
defaults:
  - override /data: temporal_xor
  - override /model: elman
  - override /optim: adamw

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(4)

data:
  batch_size: 128
model:
  hidden: [16]
optim:
  lr: 0.02
  schedule: cosine
trainer:
  max_epochs: 20
objective: val/acc
logging:
  lesson: temporal_xor
