name: dataset
standardize: true
source:
  _target_: null # a torch Dataset's class. Its arguments are further keys: +data.source.root=photos
