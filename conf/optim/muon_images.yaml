# What model=resnet trains with, unless another optimizer is named.
defaults:
  - muon
  - _self_

lr: 0.005
momentum: 0.7
beta2: 0.99
weight_decay: 0.4
decay_steps: 1000
ema: 0.95
