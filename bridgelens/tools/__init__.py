"""What is built on contexts: sweeps, grids, training, checks and pictures."""
