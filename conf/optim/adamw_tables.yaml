# What data=table trains with, unless another optimizer is named.
defaults:
  - adamw
  - _self_

lr: 0.01
weight_decay: 0.05
beta2: 0.95
ema: 0.99
warmup: 1.0
schedule: cosine
