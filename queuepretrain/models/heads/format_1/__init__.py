"""The dense heads of format 1. Its models open with them, and its stopped runs finish with them."""
