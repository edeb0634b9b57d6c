"""Where a set keeps things: its files, its parts, and the images that its tables name."""
