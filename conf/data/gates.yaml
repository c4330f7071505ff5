name: gates
# Four rows are the whole truth table, so none is held out.
val_fraction: 0.0
test_fraction: 0.0
