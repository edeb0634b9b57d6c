"""Images with captions, from any source."""

import itertools
import os

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.base import Rows, Source
from queuepretrain.data.sources.recognise import open_source, part_to_score
from queuepretrain.data.tables.columns import EVERY_OTHER
from queuepretrain.errors import NoCaptionsError


def captioned_columns(config: ReadConfig, required: bool = True) -> list[tables.Column]:
    return [tables.image_column(config.image_column, required), tables.text_column(config.text_column, required, True)]


def captioned_rows(source: Source, with_blank: bool = False) -> Rows:
    """The rows that have both an image and a caption, one for each caption. The others are counted.

    `with_blank` keeps an image with no caption, if any other has one.
    """
    rows = source.rows().one_for_each_caption()
    whole = [bool(image and text) for image, text in zip(rows.images or [], rows.texts or [], strict=False)]
    if not any(whole):
        hint = ": put each caption in a .txt file with its image's name" if os.path.isdir(source.name) else ""
        raise NoCaptionsError(f"{source} has no image with a caption{hint}")
    if with_blank:
        whole = list(map(bool, rows.images or []))
    source.reading.skips.empty_rows += whole.count(False)
    return rows if all(whole) else rows.select(list(itertools.compress(itertools.count(), whole)))


def pairs_of(source: Source, with_blank: bool = False) -> Pairs:
    skips = source.reading.skips
    lost_before = skips.count
    rows = captioned_rows(source, with_blank)
    pairs = Pairs.of(rows.cells["image"], rows.cells["text"])
    skips.total += len(pairs.images) + skips.count - lost_before
    return pairs


def read_pairs(data: Data, config: ReadConfig, skips: Skips) -> Pairs:
    """The pairs that a model is scored on: the set's validation part, if it has one."""
    return pairs_of(part_to_score(open_source(data, config, skips, captioned_columns(config))))


def read_rows(data: Data, config: ReadConfig, skips: Skips, with_columns: bool = False) -> Rows:
    """Every row of every part, blank ones too. A side that the source lacks is None."""
    columns = captioned_columns(config, required=False) + ([EVERY_OTHER] if with_columns else [])
    source = open_source(data, config, skips, columns)
    rows = source.rows().one_for_each_caption()
    skips.found(source.layout)
    return rows
