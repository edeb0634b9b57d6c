"""Libraries that only some features need."""

import importlib
from typing import Any

from queuepretrain.errors import UserError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise UserError(f"this needs {module}: {install_line(extra)}") from None


def install_line(extra: str) -> str:
    return f'in the project\'s folder, run pip install ".[{extra}]"'  # cmd.exe knows no single quotes
