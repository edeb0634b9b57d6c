"""The formats' names, for the command line and the server. It imports nothing heavy."""

from typing import Literal, get_args

FormatName = Literal["model", "timm", "transformers", "open_clip", "onnx"]  # `model` is our own folder
FORMAT_NAMES: tuple[FormatName, ...] = get_args(FormatName)
