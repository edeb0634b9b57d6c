"""Scores, as pure functions of tensors."""
