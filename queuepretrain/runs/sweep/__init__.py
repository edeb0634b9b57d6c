"""A grid of pretraining runs: what varies, running each cell, and comparing them."""
