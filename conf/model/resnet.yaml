# @package _global_
# A small residual CNN, with the recipe that suits it.
defaults:
  - override /optim: muon_images

model:
  name: resnet
  init: uniform

data:
  batch_size: 64

augment:
  shift: auto
  flip: auto
  cutout: 0.25
  brightness: 0.2
  contrast: 0.2

label_smoothing: auto

optim:
  schedule: linear
  interval: step
  warmup: 2

trainer:
  max_epochs: 36
  patience: null # the gain comes as the rate falls
