"""The layouts in which annotation tools and published sets keep boxes and masks, one to a file."""
