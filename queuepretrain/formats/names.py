"""The formats' names, for the command line and the server. It imports nothing heavy."""

from typing import Literal, get_args

# `model` is our own folder.
FormatName = Literal["model", "timm", "transformers", "sentence_transformers", "open_clip", "onnx"]
FORMAT_NAMES: tuple[FormatName, ...] = get_args(FormatName)
