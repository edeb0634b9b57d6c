"""Model formats, in and out: ours and other libraries'. Each export is reloaded there and compared with its source."""
