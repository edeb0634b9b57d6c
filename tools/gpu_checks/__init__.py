"""Checks that need a GPU. See `python -m tools.gpu_checks --help`."""
