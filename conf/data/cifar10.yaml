name: cifar10
batch_size: 128
val_fraction: 0.1 # of the 50,000; the official test set is kept
standardize: true
