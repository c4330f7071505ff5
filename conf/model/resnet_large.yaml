# @package _global_
defaults:
  - resnet
  - _self_
  - override /optim: adamw_images

model:
  channels: [128, 256, 512]
  blocks: 2
