name: moons
noise: 0.35
