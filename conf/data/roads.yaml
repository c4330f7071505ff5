name: roads
rows: 2400
noise: 0.05 # white is 1
# 1,200 roads train, as in ALVINN.
val_fraction: 0.125
test_fraction: 0.375
standardize: true
