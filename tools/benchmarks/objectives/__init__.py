"""CoCa, and learning from clicks."""
