"""Training on pairs of images and texts."""
