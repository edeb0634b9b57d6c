"""All the sources of a pretraining run, read and fingerprinted, before anything is held out."""

from dataclasses import dataclass, replace

import numpy as np

from queuepretrain.config.data import Data, ExtraSource, PairDataConfig, ReadConfig
from queuepretrain.config.pretraining import ClickConfig
from queuepretrain.data.clicks.links import Links, read_clicks
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.holdout import TrainedOn
from queuepretrain.data.pairs import Pairs, renumbered
from queuepretrain.data.pretraining.reader import Format1, Reader
from queuepretrain.data.pretraining.uncaptioned import has_text
from queuepretrain.data.shards.stream import ShardStream
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError


@dataclass(frozen=True)
class TrainingSets:
    """Copies of an image share one id. `pairs` lists every image once, those of `links` too, with its fingerprint."""

    pairs: Pairs
    source_of_row: np.ndarray  # 0 for `data.train`, then the further sources
    val: Pairs | None
    skips: Skips
    stream: ShardStream | None  # `pairs` then has its first samples
    links: Links | None  # its rows index the images of `pairs`

    @property
    def marks(self) -> np.ndarray:
        assert self.pairs.marks is not None
        return self.pairs.marks

    def main_images(self) -> np.ndarray:
        """The images of `data.train`, in order of first appearance. If any has a caption, only those that do."""
        rows = self.source_of_row == 0
        captioned = rows & has_text(self.pairs)
        return renumbered(self.pairs.rows[captioned if captioned.any() else rows, 0])[0]

    def without(self, unseen: np.ndarray) -> "TrainingSets":
        """`unseen` flags images. What is left lists only the images that it uses."""
        keep = ~unseen[self.pairs.rows[:, 0]]
        links = self.links.select(~unseen[self.links.rows].any(1)) if self.links else None
        return replace(self, pairs=self.pairs.select(keep), source_of_row=self.source_of_row[keep], links=links or None)

    def holding_out(self, held: np.ndarray) -> "TrainingSets":
        """The images that `held` flags leave every source, and their rows of `data.train` are the validation set."""
        rows = held[self.pairs.rows[:, 0]] & (self.source_of_row == 0)
        return replace(self.without(held), val=self.pairs.select(rows) if rows.any() else self.val)

    def holding_out_of_stream(self, val: Pairs | None, with_copies: bool) -> "TrainingSets":
        """`val` has left the stream. With `with_copies`, its images leave every source, wherever else they lie."""
        assert self.stream
        held = self.marks == 0
        if val and val.marks is not None and with_copies:
            self.stream.unseen = frozenset(val.marks.tolist())
            held = np.isin(self.marks, val.marks)
        elif val:  # a short stream's first samples reach its end
            gone = set(val.images)
            held = np.array([image in gone for image in self.pairs.images])
        return replace(self.without(held), val=val)

    def added_to(self, record: TrainedOn) -> TrainedOn:
        """The record of a model that has trained on these sets as well."""
        for part in (self.pairs, self.links):
            if part and part.marks is not None:
                record = record.plus(part.marks)
        if not self.stream:
            return record
        spared = np.array(sorted(self.stream.unseen), np.uint64)
        listed = self.stream.listed_marks()
        record = record.plus(listed[~np.isin(listed, spared)])
        return TrainedOn(record.images, np.union1d(record.shards, self.stream.marks), spared)

    def rows_digest(self) -> str:
        """Of the rows and texts, but not of what the images show."""
        return "".join(part.digest() for part in (self.pairs, self.val, self.stream, self.links) if part)


def read_sets(
    data: PairDataConfig,
    clicks: ClickConfig | None,
    skips: Skips,
    format_1: Format1 | None = None,
    taught: bool = False,
) -> TrainingSets:
    """Less the missing files. With `clicks`, `data.train` is a click log. If `taught`, a text may be empty."""
    if data.train is None:
        raise UserError("data.train is required: name a table, a folder or shards")
    reader = Reader(data, skips, format_1, taught=taught)
    links = val = stream = None
    if clicks:
        main, links = read_clicks(data.train, data, clicks, skips)
    else:
        main, val = reader.read(data.train, data, "train")
        stream = reader.stream
    further = [reader.read(source.path, _reading(data, source), "further")[0] for source in data.sources.values()]
    if data.val:
        val = reader.read(data.val, data, "val")[0]

    sets = [main, *further]
    pairs = Pairs.joined(sets)
    images = pairs.images + links.images if links else pairs.images
    found = Fingerprints.of(images + val.images if val else images, skips)
    skips.enforce_limit()
    first, marks = found.first[: len(images)], found.marks[: len(images)]
    if stream and format_1:  # the first samples of its stream kept their copies
        first[: len(main.images)] = np.arange(len(main.images))
    if val:
        val = replace(val, marks=found.marks[len(images) :])
        if shared := found.count_shared(len(images)):
            skips.note(f"{shared} validation images are also in the training set, which flatters the recall")
    if links:
        ends = first[links.rows + len(pairs.images)]
        usable = marks[ends].all(1) & (ends[:, 0] != ends[:, 1])
        links = Links(images, ends[usable], links.weights[usable], marks)
    image_ids, text_ids = first[pairs.rows[:, 0]], pairs.rows[:, 1]
    rows, readable = np.stack([image_ids, text_ids], axis=1), marks[image_ids] != 0
    source_of_row = np.repeat(np.arange(len(sets), dtype=np.int16), [len(one) for one in sets])
    merged = Pairs(images, pairs.texts, rows[readable], marks)
    return TrainingSets(merged, source_of_row[readable], val, skips, stream, links)


def read_for_training(data: Data, val: Data | None, config: ReadConfig, skips: Skips) -> tuple[Pairs, Pairs | None]:
    """One set as a run would read it, but never streamed. A set of a test part alone has no training pairs."""
    reader = Reader(PairDataConfig(encoding=config.encoding, val=val), skips, None, lists_all=True)
    train, own_val = reader.read(data, config, "train")
    return train, reader.read(val, config, "val")[0] if val else own_val


def _reading(data: PairDataConfig, source: ExtraSource) -> ReadConfig:
    named = {name: getattr(source, name) for name in ("image_column", "text_column", "label_column")}
    return ReadConfig(encoding=data.encoding, **named)
