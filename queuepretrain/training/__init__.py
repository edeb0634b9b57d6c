"""The one training loop and its Lightning modules."""
