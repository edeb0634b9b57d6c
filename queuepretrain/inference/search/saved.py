"""The files of `embed`: arrays in an .npz, or a Parquet table. Each records which model made it."""

import json
import zipfile
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from queuepretrain.data.refs import exact_fingerprint
from queuepretrain.data.sources.base import Rows
from queuepretrain.data.tables import TABLE_SUFFIXES, parquet
from queuepretrain.errors import UserError
from queuepretrain.files import atomic

if TYPE_CHECKING:
    import pyarrow

    from queuepretrain.inference.embedder import Embedder

MODEL_KEY = parquet.VECTORS_KEY  # an .npz has it in its zip comment, so that its arrays are the rows' alone


def model_fingerprint(model: "Embedder") -> str:
    """Of its weights, wherever its folder lies."""
    return "".join(exact_fingerprint(str(path)).hex() for path in model.folder.weight_files)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def holds_vectors(path: Path) -> bool:
    if not is_parquet(path) or not path.is_file():
        return path.suffix.lower() == ".npz"
    with parquet.opened(str(path)) as file:
        kinds = {field.name: str(field.type) for field in file.schema_arrow}
    return any(number in kinds.get("image", "") for number in ("float>", "double>")) or bool(model_of(path))


def check_target(path: Path) -> None:
    """Only an earlier result is replaced."""
    if path.suffix.lower() in TABLE_SUFFIXES and not is_parquet(path) and not path.exists():
        raise UserError(f"{path}: vectors are written as .npz or .parquet")
    is_replaceable = path.is_file() and (path.suffix == ".npz" or (is_parquet(path) and model_of(path)))
    if path.exists() and not is_replaceable:
        raise UserError(f"{path} exists and is not an .npz file or a .parquet file of `embed`: choose another name")


def write(target: Path, arrays: Mapping[str, np.ndarray], rows: Rows, model: str) -> None:
    with atomic(target) as path:
        if is_parquet(target):
            _write_parquet(path, arrays, rows, model)
            return
        with path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]  # numpy 2.0 would save allow_pickle= as an array
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = MODEL_KEY + model.encode()


def _write_parquet(path: Path, arrays: Mapping[str, np.ndarray], rows: Rows, model: str) -> None:
    import pyarrow
    from pyarrow.parquet import write_table

    columns = {}
    for name, array in arrays.items():
        flat = pyarrow.array(array.ravel())
        columns[name] = pyarrow.FixedSizeListArray.from_arrays(flat, array.shape[1]) if array.ndim == 2 else flat
    for name, cells in rows.named_columns().items():
        columns[_unused(name, columns)] = _as_column(cells)
    plain = [name for name in columns if name not in ("image", "text")]
    write_table(pyarrow.table(columns, metadata={MODEL_KEY: model}), path, use_dictionary=plain)


def _unused(name: str, names: Container[str]) -> str:
    return _unused(f"{name}_column", names) if name in names else name


def _as_column(cells: list[Any]) -> "pyarrow.Array":
    """In their own type; as JSON where they have none in common."""
    import pyarrow

    with suppress(pyarrow.ArrowException, OverflowError, UnicodeError):
        column = pyarrow.array(cells)
        if "struct<>" not in str(column.type):
            return column
    return pyarrow.array([None if cell is None else json.dumps(cell, default=str) for cell in cells])


def model_of(path: Path) -> str | None:
    """None for a file that `embed` did not write, or wrote before it recorded this."""
    if is_parquet(path):
        with parquet.opened(str(path)) as file:
            return (file.schema_arrow.metadata or {}).get(MODEL_KEY, b"").decode() or None
    with _reading(path), zipfile.ZipFile(path) as archive:
        return archive.comment.removeprefix(MODEL_KEY).decode() if archive.comment.startswith(MODEL_KEY) else None


def read_array(path: Path, name: str) -> np.ndarray | None:
    if not is_parquet(path):
        with _reading(path), np.load(path, allow_pickle=False) as arrays:
            return arrays.get(name)
    with parquet.opened(str(path)) as file:
        if name not in file.schema_arrow.names:
            return None
        column = file.read([name]).column(0).combine_chunks()
    if name != "image":
        return np.array(column.to_pylist(), str)
    lengths = set(column.value_lengths().to_pylist())
    if len(lengths) != 1 or None in lengths:
        raise UserError(f"{path}: the vectors of its `image` column are not all of one length")
    return column.flatten().to_numpy(zero_copy_only=False, writable=True).reshape(len(column), -1)


def read_columns(path: Path) -> dict[str, list[Any]]:
    """Those beside the vectors and the paths."""
    if not is_parquet(path):
        return {}
    with parquet.opened(str(path)) as file:
        return file.read(
            [name for name in file.schema_arrow.names if name not in ("image", "text", "path")]
        ).to_pydict()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except ValueError, TypeError, EOFError, zipfile.BadZipFile:
        raise UserError(f"{path} is not a whole .npz file of plain arrays") from None
