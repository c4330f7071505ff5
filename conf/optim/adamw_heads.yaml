# What model=head trains with, unless another optimizer is named.
defaults:
  - adamw
  - _self_

lr: 0.0003
