# @package _global_
# One unit cuts a half-plane. A hidden layer of three bounds a triangle, and two layers join two triangles.
defaults:
  - override /data: regions
  - override /optim: adamw

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.shape: half_plane,convex,union
      model.hidden: "[],[3],[12,6]"
      seed: range(4)

data:
  batch_size: 100
  standardize: true
model:
  activation: tanh
optim:
  lr: 0.1
  weight_decay: 0.0
  schedule: cosine
trainer:
  max_epochs: 40
objective: val/acc
logging:
  lesson: regions
