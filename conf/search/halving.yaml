# @package _global_
search:
  name: halving

hydra:
  mode: MULTIRUN
