"""In a server's job, the files that the data names must lie inside the upload."""

import os
import re

from queuepretrain.errors import UserError

VARIABLE = "QUEUEPRETRAIN_DATA_ROOT"
NAMES_A_PROTOCOL = re.compile(r"[A-Za-z][\w+.-]*:")


def is_bounded() -> bool:
    return bool(os.environ.get(VARIABLE))


def is_allowed(path: str | os.PathLike[str]) -> bool:
    root = os.environ.get(VARIABLE)
    return not root or f"{os.path.abspath(path)}{os.sep}".startswith(root + os.sep)  # uploads hold no links


def leads_outside(name: str, folder: str | os.PathLike[str]) -> bool:
    """`name` is a path that a user's file gives, relative to `folder`."""
    return is_bounded() and bool(
        os.path.isabs(name) or NAMES_A_PROTOCOL.match(name) or not is_allowed(os.path.join(folder, name))
    )


def check_name(name: str, folder: str | os.PathLike[str]) -> None:
    if leads_outside(name, folder):
        raise UserError(f"'{name[:200]}' is outside the upload: name files by their paths within it")
