"""A pretraining run's sources: reading each, joining them, and their shares of a batch."""
