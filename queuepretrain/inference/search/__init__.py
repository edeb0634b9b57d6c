"""Searching a collection of images."""
