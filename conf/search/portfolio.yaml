# @package _global_
search:
  name: portfolio

hydra:
  mode: MULTIRUN
