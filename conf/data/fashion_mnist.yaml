name: fashion_mnist
batch_size: 128
val_fraction: 0.1 # of the 60,000; the official test set is kept
