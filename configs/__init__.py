"""Presets, installed as `queuepretrain.presets`."""
