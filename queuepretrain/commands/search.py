"""Find the images that best match a text or an image."""

import os
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load_embedder
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.config.schema import Precision
from queuepretrain.data.images import as_image
from queuepretrain.errors import UserError

PathLike = str | os.PathLike[str]
MAX_ON_A_SHEET = 100


def open_index(run: PathLike, data: object, device: str = "auto", precision: Precision = "fp32", **reading: Any) -> Any:
    """A table, a folder or a file of `embed`, ready for many calls of `.search(text=..., image=..., top=...)`."""
    config = validate(ReadConfig, reading)
    from queuepretrain.inference.search.index import SearchIndex

    return SearchIndex(load_embedder(run, device, precision), as_source(data), config)


def search(
    run: PathLike,
    data: object,
    text: str | None = None,
    image: Any = None,
    top: int = 10,
    sheet: PathLike | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """The `top` matches, best first. `sheet` names a PNG to draw them in."""
    from queuepretrain.inference.search.contact_sheet import draw_results, is_replaceable
    from queuepretrain.inference.search.index import check_query

    check_query(text, image, top)
    if sheet and not is_replaceable(Path(sheet)):
        raise UserError(f"--sheet {sheet} must end in .png, and must not be a picture that search did not draw")
    image = None if image is None else as_image(image, "the query")
    index = open_index(run, data, **options)
    results = index.search(text, image, top)
    if sheet:
        if index.images is None:
            raise UserError(f"{data} has no `path` array, so there is nothing to draw")
        tiles = [(index.images[result["row"]], f"{result['score']:.3f}") for result in results[:MAX_ON_A_SHEET]]
        draw_results(Path(sheet), text or "", tiles if image is None else [(image, "query"), *tiles])
    return results
