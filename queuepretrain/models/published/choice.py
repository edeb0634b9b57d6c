"""Which reader a published folder needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from queuepretrain.errors import UserError
from queuepretrain.models.published import open_clip, transformers_clip
from queuepretrain.models.published.source import Published, UnsupportedError


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns what a reader finds wrong into a message for the user."""
    try:
        yield
    except UnsupportedError as error:
        raise UserError(f"cannot load {name}: {error}, which is not supported") from None
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, FileNotFoundError) as error:
        raise UserError(f"cannot load {name}: its files are damaged or incomplete: {error!r:.300}") from error


def read_published(folder: Path, base: str | None) -> Published | None:
    """`base` is its hub name, if it came by one. None if `folder` is in neither library's format."""
    is_open_clip, is_transformers = ((folder / reader.CONFIG).is_file() for reader in (open_clip, transformers_clip))
    if is_open_clip and ((folder / open_clip.WEIGHTS).is_file() or not is_transformers):
        published = open_clip.read_open_clip(folder, base)
    elif is_transformers:
        published = transformers_clip.read_transformers_clip(folder, base)
    else:
        return None
    published.tensors.check(published.links)
    return published
