name: arrays
standardize: true
