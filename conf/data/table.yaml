# @package _global_
defaults:
  - override /optim: adamw_tables

data:
  name: table
  standardize: true
  target_encoding: true

model:
  init_scale: 0.25 # tables have few rows, and small first weights overfit them less

trainer:
  max_epochs: 200
  patience: 20
