# @package _global_
defaults:
  - resnet
  - _self_
  - override /optim: muon_images

model:
  channels: [128, 256, 512]
  blocks: 2
