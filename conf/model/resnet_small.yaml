# @package _global_
defaults:
  - resnet
  - _self_
  - override /optim: adamw_images

model:
  channels: [32, 64, 128]
