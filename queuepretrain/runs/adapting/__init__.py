"""Adapting an aligned model: encode once, fit a map, train the upper blocks, and keep what helps."""
