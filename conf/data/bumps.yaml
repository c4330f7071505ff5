name: bumps
