# @package _global_
search:
  name: random

hydra:
  mode: MULTIRUN
