"""Other libraries' model formats. Each export is reloaded there and compared with its source."""
