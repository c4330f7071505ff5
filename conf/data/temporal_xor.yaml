name: temporal_xor
rows: 9000
split: ordered # neighbouring windows overlap
standardize: true
