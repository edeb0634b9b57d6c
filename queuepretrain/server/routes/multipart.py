"""A multipart form that is already in memory, split at its boundaries.

Starlette's parser streams through callbacks and temporary files. That was a third of what a call to `embed` costs
beside the model.
"""

import re

from queuepretrain.data.refs import ImageBytes
from queuepretrain.errors import UserError

MOST_FIELDS, LONGEST_HEADERS, LONGEST_TEXT = 4000, 2**13, 2**20
DISPOSITION = re.compile(r"\r\ncontent-disposition:([^\r\n]*)", re.IGNORECASE)
OPTION = re.compile(r';\s*([\w*-]+)=(?:"((?:[^"\\]|\\.)*)"|([^;\s]*))')

Fields = list[tuple[str, str | ImageBytes]]


def multipart_fields(content_type: str, body: bytes) -> Fields:
    boundary = _options(content_type).get("boundary", "").encode("latin-1")
    pieces = (b"\r\n" + body).split(b"\r\n--" + boundary, MOST_FIELDS + 2)
    if len(pieces) > MOST_FIELDS + 2:
        raise UserError(f"a form may have at most {MOST_FIELDS} fields")
    if not boundary or len(pieces) < 2 or not pieces[-1].startswith(b"--"):
        raise UserError("the form is cut short, or does not have the boundary that it names")
    return list(map(_field, pieces[1:-1]))


def _field(piece: bytes) -> tuple[str, str | ImageBytes]:
    end = piece.find(b"\r\n\r\n", 0, LONGEST_HEADERS)
    disposition = DISPOSITION.search(_text(piece[: max(end, 0)]))
    options, content = _options(disposition[1] if disposition else ""), piece[end + 4 :]
    if "name" not in options:
        raise UserError("a field of the form has no name")
    if "filename" in options or "filename*" in options:
        return options["name"], ImageBytes(options.get("filename") or "image", content)
    if len(content) > LONGEST_TEXT:
        raise UserError(f"`{options['name'][:50]}` is a text of more than 1 MB: a picture must be sent as a file")
    return options["name"], _text(content)


def _options(header: str) -> dict[str, str]:
    found = OPTION.findall(header)
    return {name.lower(): bare or quoted.replace('\\"', '"').replace("\\\\", "\\") for name, quoted, bare in found}


def _text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:  # as Starlette reads it
        return content.decode("latin-1")
