# @package _global_
# A large network on 60 noisy points, with every mix of four remedies.
defaults:
  - _self_
  - /experiment/overfitting: to_the_end
  - override /data: moons
  - override /optim: adamw

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      experiment/overfitting: to_the_end,early_stopping
      optim.l1: 0,1e-4,1e-3,1e-2
      optim.l2: 0,1e-3,1e-2,1e-1
      model.dropout: 0,0.4,0.6,0.8

data:
  train_size: 60
  val_fraction: 0.1
  test_fraction: 0.8
  batch_size: 60
model:
  hidden: [32, 32]
optim:
  lr: 0.02
  weight_decay: 0.0
trainer:
  max_epochs: 200
objective: val/acc
logging:
  lesson: overfitting
  every: 0
