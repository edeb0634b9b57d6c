"""Losses and the queue. They take tensors and know no model."""
