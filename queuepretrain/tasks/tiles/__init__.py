"""Large photos with small objects, cut into tiles of one size for training and prediction alike."""
