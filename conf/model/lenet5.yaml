name: lenet5
channels: [6, 16]
kernels: 5
padding: [2, 0]
hidden: [120, 84]
