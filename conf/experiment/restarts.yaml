# @package _global_
# A network that is only just large enough for its task, from 64 random starts.
defaults:
  - override /data: regions
  - override /optim: adamw

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(64)

data:
  shape: union
  batch_size: 100
  standardize: true
model:
  hidden: [6, 2]
  activation: tanh
optim:
  lr: 0.1
  weight_decay: 0.0
  schedule: cosine
trainer:
  max_epochs: 60
objective: val/acc
logging:
  lesson: restarts
