name: custom
# A dense output layer follows these.
layers:
  - { _target_: Flatten }
  - { _target_: Linear, units: 64 }
  - { _target_: Activation, function: relu }
  - { _target_: Dropout }
