"""Which settings a server's client may give. A field says so in its type, and one that does not is closed."""

from enum import Enum
from typing import Annotated, TypeVar

from pydantic.fields import FieldInfo

Value = TypeVar("Value")  # a `type` statement would hide the marks from pydantic's fields


class Access(Enum):
    CLOSED = "closed"
    OPEN = "open"
    UPLOADED = "uploaded"


Open = Annotated[Value, Access.OPEN]  # any value: so never a path, a URL, a model's name or a share of the machine
Uploaded = Annotated[Value, Access.UPLOADED]  # a path within the job's upload


def access_of(field: FieldInfo) -> Access:
    return next((mark for mark in field.metadata if isinstance(mark, Access)), Access.CLOSED)
