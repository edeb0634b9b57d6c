"""The optimiser and its rules."""
