"""Find the images that best match a text or an image."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from queuepretrain.commands.load import load_embedder
from queuepretrain.config.data import ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.config.schema import InferencePrecision
from queuepretrain.data.images import as_image
from queuepretrain.errors import UserError

if TYPE_CHECKING:
    from queuepretrain.inference.loaded import AnyImage
    from queuepretrain.inference.search.index import Match, SearchIndex

PathLike = str | os.PathLike[str]
MAX_ON_A_SHEET = 100


def open_index(
    run: PathLike, data: object, device: str = "auto", precision: InferencePrecision = "fp32", **reading: Any
) -> "SearchIndex":
    """A table, a folder or a file of `embed`, ready for many calls of `.search(text=..., image=..., top=...)`."""
    config = validate(ReadConfig, reading)
    from queuepretrain.inference.search.index import SearchIndex

    return SearchIndex(load_embedder(run, device, precision), as_source(data), config)


def search(
    run: PathLike,
    data: object,
    text: str | None = None,
    image: "AnyImage | None" = None,
    top: int = 10,
    sheet: PathLike | None = None,
    **options: Any,
) -> "list[Match]":
    """The `top` matches, best first, as `SearchIndex.search` gives them. `sheet` names a PNG to draw them in."""
    from queuepretrain.inference.search.contact_sheet import MATCH_LINES, draw_results, is_replaceable, match_label
    from queuepretrain.inference.search.index import check_query

    check_query(text, image, top)
    if sheet and not is_replaceable(Path(sheet)):
        raise UserError(f"--sheet {sheet} must end in .png, and must not be a picture that search did not draw")
    query = None if image is None else as_image(image, "the query")
    index = open_index(run, data, **options)
    results = index.search(text, query, top)
    if sheet:
        if not index.images:
            raise UserError(f"{data} has no `path` array, so there is nothing to draw")
        tiles = [(index.images[match["row"]], match_label(match)) for match in results[:MAX_ON_A_SHEET]]
        lines = MATCH_LINES if index.columns else 1
        draw_results(Path(sheet), text or "", tiles if query is None else [(query, "query"), *tiles], lines)
    return results
