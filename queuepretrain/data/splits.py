"""What a pretraining run trains and validates on, from all of its sources."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from queuepretrain.config.data import ExtraSource, PairDataConfig, ReadConfig
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data import remote
from queuepretrain.data.batching.order import Part
from queuepretrain.data.clicks.links import Links, read_clicks
from queuepretrain.data.clips import mostly_clips
from queuepretrain.data.copies import count_shared, originals
from queuepretrain.data.pairs import ImageFile, Pairs, held_out
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.labels import read_labelled, split_folder
from queuepretrain.data.sources.rows import read_pairs
from queuepretrain.data.sources.shards import find_shards
from queuepretrain.data.sources.stream import ShardStream
from queuepretrain.data.tables import tables_in
from queuepretrain.errors import NoCaptionsError, UserError

if TYPE_CHECKING:
    from queuepretrain.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_INDEXED_SAMPLES = 50_000  # local shards with more are streamed


@dataclass(frozen=True)
class Splits:
    train: Pairs  # with a stream, its first samples and the other sources
    val: Pairs | None
    skips: Skips
    parts: list[Part]  # what training draws from; a stream's rows are numbered after `train`'s
    stream: ShardStream | None = None
    links: Links | None = None

    @property
    def samples(self) -> int:
        return sum(part.count for part in self.parts) or len(self.links or ())

    @property
    def has_clips(self) -> bool:
        return mostly_clips(self.train.images or (self.links.images if self.links else []))

    def report(self, tokenizer: "Tokenizer") -> None:
        """Say what was read, as a run starts."""
        log.info("%d training pairs, %d validation pairs", self.samples, len(self.val or ()))

    def model_files(self) -> dict[str, bytes]:
        """What a model's folder keeps about its training data."""
        return {}

    def digest(self) -> str:
        return "".join(part.digest() for part in (self.train, self.val, self.stream, self.links) if part)


def read_splits(config: PretrainConfig) -> Splits:
    """Less the missing files. In training, copies of an image share one id."""
    data, skips = config.data, Skips(config.data.max_skipped)
    if data.train is None:
        raise UserError("data.train is required: name a table, a folder or shards")
    links = stream = val = None
    if config.objective == "clicks":
        main, links = read_clicks(data.train, data, config.clicks, skips)
    elif stream := _stream_of(data.train, data, skips):
        val = None if data.val else stream.hold_out(data.holdout)
        main = stream.head()
    else:
        main = _read_source(data.train, data, data, skips, "train")
    sets = [main, *(_read_source(s.path, _reading(data, s), data, skips) for s in data.sources.values())]
    if data.val:
        val = _read_source(data.val, data, data, skips, "val")

    indexed = [image for pairs in sets[bool(stream) :] for image in pairs.images] + (links.images if links else [])
    first = originals(indexed + (val.images if val and data.val else []), skips)
    skips.enforce_limit()
    kept: dict[ImageFile, ImageFile] = {image: first[image] for image in indexed if image in first}
    if val and data.val:
        if shared := count_shared(first, indexed, val.images):
            log.warning("%d validation images are also in the training set, which flatters the recall", shared)
    elif not stream and len(main):
        whole = main.renamed(kept)
        held = held_out(len(whole.images), data.holdout)
        val = whole.select(held[whole.rows[:, 0]]) if held.any() else None
        unseen = set(val.images if val else ())
        kept = {image: original for image, original in kept.items() if original not in unseen}
    sets = [pairs if stream and pairs is main else pairs.renamed(kept) for pairs in sets]
    train, links = Pairs.joined(sets), links and links.renamed(kept)
    if (len(train) or not links) and (len(train.images) < 2 or len(train.texts) < 2):
        raise UserError(f"{data.train} needs at least two different images and captions to contrast")
    return Splits(train, val, skips, _parts(sets, stream, data), stream, links or None)


def _stream_of(source: Path | str, config: ReadConfig, skips: Skips) -> ShardStream | None:
    if not (shards := find_shards(source)):
        return None
    damage = Skips(quiet=True)
    stream = ShardStream(shards, config.encoding, damage)
    if not len(stream) or (len(stream) <= MAX_INDEXED_SAMPLES and not remote.is_url(source)):
        return None
    skips.total += len(stream) + damage.count
    skips.add_all(list(damage.lost.items()))
    return stream


def _reading(data: PairDataConfig, source: ExtraSource) -> ReadConfig:
    return ReadConfig(encoding=data.encoding, **source.model_dump(exclude={"path", "weight"}))


def _read_source(
    source: Path | str, reading: ReadConfig, data: PairDataConfig, skips: Skips, role: str = "further"
) -> Pairs:
    """Captioned pairs, or labelled images with their labels as text: one label is one text, so no negative."""
    if not reading.label_column or isinstance(source, str):
        try:
            return read_pairs(source, reading, skips)
        except NoCaptionsError as no_captions:
            # The captions may be in a column of an unusual name, or in a folder's table: labels must not stand in.
            if isinstance(source, str) or (role != "further" and (not source.is_dir() or tables_in(source))):
                raise
            failure: UserError | None = no_captions
    else:
        failure = None
    try:
        images, labels = read_labelled(split_folder(source, "val" if role == "val" else "train"), reading)
    except UserError as no_labels:
        raise failure or no_labels from None
    if failure and len(set(labels)) < 2:
        raise failure
    spelling = {label.casefold(): label.replace("_", " ") for label in reversed(labels)}
    log.info("%s: its %d labels become the text", source, len(spelling))
    pairs = Pairs.of(images, [data.label_template.replace("{}", spelling[label.casefold()]) for label in labels])
    skips.total += len(pairs.images)
    return pairs


def _parts(sets: list[Pairs], stream: ShardStream | None, data: PairDataConfig) -> list[Part]:
    counts = [len(pairs) for pairs in sets]
    starts = np.cumsum([0, *counts]).tolist()
    if stream:
        starts[0], counts[0] = starts[-1], len(stream)
    weights = [None, *(source.weight for source in data.sources.values())]
    sources = [source for source in zip(starts, counts, weights, strict=False) if source[1]]
    left = 1 - sum(weight or 0 for _, _, weight in sources)
    unweighted = sum(count for _, count, weight in sources if weight is None)
    return [Part(start, count, weight or left * count / unweighted) for start, count, weight in sources]
