"""Loaded models that take raw inputs."""
