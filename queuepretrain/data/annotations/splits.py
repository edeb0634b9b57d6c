"""TEMPORARY: import from queuepretrain.tasks.splits."""

import importlib

read_annotated_splits = importlib.import_module("queuepretrain.tasks.splits").read_annotated_splits
