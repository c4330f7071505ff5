# @package _global_
defaults:
  - resnet
  - _self_
  - override /optim: muon_images

model:
  channels: [32, 64, 128]
