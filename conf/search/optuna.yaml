# @package _global_
search:
  name: optuna

hydra:
  mode: MULTIRUN
