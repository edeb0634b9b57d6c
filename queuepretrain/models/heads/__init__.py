"""An image tower with a head for each fine-tuning task."""
