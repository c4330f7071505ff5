name: regions
