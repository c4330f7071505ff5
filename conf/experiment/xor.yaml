# @package _global_
# No line separates XOR, so the perceptron fails. One hidden layer succeeds.
defaults:
  - _self_
  - /experiment/xor: hidden_layer
  - override /data: xor

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      experiment/xor: perceptron,hidden_layer
      seed: range(8)

optim:
  lr: 0.2
trainer:
  max_epochs: 150
objective: val/acc
logging:
  lesson: regions
