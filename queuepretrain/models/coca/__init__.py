"""CoCa: poolers, a caption decoder, and generation."""
