"""Users' files in, batches out."""
