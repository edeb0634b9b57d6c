"""The image and text encoders."""
