# @package _global_
# Two sizes of the residual network on Fashion-MNIST. So many images need few epochs, and little augmentation.
defaults:
  - override /data: fashion_mnist
  - override /model: resnet

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: resnet_small,resnet

data:
  batch_size: 128
  val_fraction: 0.03333 # 2,000 images
augment:
  shift: 1
  flip: true
  brightness: 0.0
  contrast: 0.0
optim:
  warmup: 0.5
trainer:
  max_epochs: 10
logging:
  lesson: published
