name: cnn
hidden: [128]
