# What model=resnet trains with, unless another optimizer is named.
defaults:
  - adamw
  - _self_

lr: 0.005
weight_decay: 0.5
beta2: 0.99
