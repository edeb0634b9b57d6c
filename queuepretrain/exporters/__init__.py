"""Models in other libraries' formats. Each export is reloaded there and compared with its source."""
