name: elman
activation: tanh
