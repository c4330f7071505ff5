# What data=table trains with, unless another optimizer is named.
defaults:
  - adamw
  - _self_

lr: 0.015
weight_decay: 0.2
decay_steps: 6000
beta2: 0.95
ema: 0.99
warmup: 1.0
schedule: cosine
