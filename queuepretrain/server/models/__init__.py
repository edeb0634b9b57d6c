"""Finished models: what they can do, and answering with them."""
