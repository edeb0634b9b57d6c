"""What a pretraining run trains and validates on, from all of its sources."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from queuepretrain.config.data import PairDataConfig
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.order import Part
from queuepretrain.data.clicks.links import Links
from queuepretrain.data.clips import mostly_clips
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.history import format_1_digest, refuse_format_1, seen_in, sets_of_format_1, trained_on
from queuepretrain.data.holdout import MAX_HELD_OUT_IMAGES, TrainedOn, held_out
from queuepretrain.data.pairs import Pairs, taken
from queuepretrain.data.shards.stream import ShardStream
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.training import TrainingSets, read_sets
from queuepretrain.errors import UserError

if TYPE_CHECKING:
    from queuepretrain.data.tokenizer import Tokenizer

CAPTIONS_MEASURED = 2000


@dataclass(frozen=True)
class Splits:
    train: Pairs  # with a stream, its first samples and the other sources
    val: Pairs | None
    skips: Skips
    parts: list[Part]  # what training draws from; a stream's rows are numbered after `train`'s
    stream: ShardStream | None = None
    links: Links | None = None
    val_origin: str = "given"
    trained_on: TrainedOn = field(default_factory=TrainedOn)  # by this run and by its `init`
    data_digest: str = ""

    @property
    def samples(self) -> int:
        return sum(part.count for part in self.parts) or len(self.links or ())

    @property
    def has_clips(self) -> bool:
        return mostly_clips(self.train.images or (self.links.images if self.links else []))

    def report(self, tokenizer: "Tokenizer") -> None:
        """Say what was read, as a run starts."""
        facts = [
            f"{self.samples} training pairs" + (", streamed" if self.stream else f" of {len(self.train.images)} images")
        ]
        if self.links:
            facts = [f"{len(self.train)} query-image clicks", f"{len(self.links)} links between images"]
        if self.val:
            facts.append(f"{len(self.val)} validation pairs of {len(self.val.images)} images ({self.val_origin})")
        else:
            facts.append("no validation set")
        self._note_cut_captions(tokenizer)
        self.skips.report(*facts)

    def _note_cut_captions(self, tokenizer: "Tokenizer") -> None:
        rows = np.random.default_rng(0).choice(len(self.train), min(len(self.train), CAPTIONS_MEASURED), replace=False)
        texts = taken(self.train.texts, self.train.rows[rows, 1])
        full = [
            (text, ids)
            for text, ids in zip(texts, tokenizer.encode(texts), strict=True)
            if len(ids) >= tokenizer.max_tokens
        ]
        cut = [(text, tuple(ids)) for text, ids in full if tokenizer.backend.encode(text[:100_000]).overflowing]
        if cut:
            alike = len(set(cut)) - len({ids for _, ids in cut})
            remark = f"{len(cut) / len(texts):.1%} of the captions are cut at text.max_tokens={tokenizer.max_tokens}"
            self.skips.note(remark + (", which makes some different ones the same" if alike else ""))

    def model_files(self) -> dict[str, bytes]:
        """What a model's folder keeps about its training data."""
        return self.trained_on.files()

    def digest(self) -> str:
        """Changes with the rows, the texts and what the images show, and not when the files are moved."""
        return self.data_digest


def hold_out(
    pairs: Pairs, share: float, most: int = MAX_HELD_OUT_IMAGES, salt: int = 0, record: TrainedOn | None = None
) -> tuple[Pairs, Pairs | None]:
    """The rest, and a slice chosen by the images' content. Another `salt` gives another slice.

    No image that `record` lists is in the slice.
    """
    marks = Fingerprints.of(pairs.images, Skips(quiet=True)).marks if pairs.marks is None else pairs.marks
    seen = seen_in(record, pairs.images, marks) if record else None
    held = held_out(marks, share, seen, most, salt)[pairs.rows[:, 0]]
    return (pairs.select(~held), pairs.select(held)) if held.any() else (pairs, None)


def read_splits(config: PretrainConfig) -> Splits:
    """Less the missing files. In training, copies of an image share one id."""
    data, skips = config.data, Skips(config.data.max_skipped)
    clicks = config.clicks if config.objective == "clicks" else None
    record, digest = trained_on(config.init), format_1_digest(config.out)
    if digest is None:
        sets = read_sets(data, clicks, skips)
        origin = "data.val" if data.val else "the set's own" if sets.val else "held out"
        sets = _cut_by_content(sets, data, record)
        digest = _digest(sets)
    elif found := sets_of_format_1(data, clicks, digest, skips):
        sets, origin = found, "as the run began"
    else:
        read_sets(data, clicks, skips)  # a fault in the data is the likelier cause
        refuse_format_1(config.out)
    train = sets.pairs
    if (len(train) or not sets.links) and (len(train.images) < 2 or len(train.texts) < 2):
        raise UserError(f"{data.train} needs at least two different images and captions to contrast")
    parts = _parts(sets, data)
    return Splits(train, sets.val, skips, parts, sets.stream, sets.links, origin, sets.added_to(record), digest)


def _cut_by_content(sets: TrainingSets, data: PairDataConfig, record: TrainedOn) -> TrainingSets:
    held = np.zeros(len(sets.marks), bool)
    if sets.val and sets.val.marks is not None:
        if seen := int(seen_in(record, sets.val.images, sets.val.marks).sum()):
            sets.skips.note(f"init was trained on {seen} validation images, which flatters the recall")
    elif sets.stream:
        val = sets.stream.hold_out(data.holdout, lambda images, marks: seen_in(record, images, marks))
        return sets.holding_out_of_stream(val, with_copies=True)
    else:
        main = sets.main_images()
        marks = sets.marks[main]
        images = taken(sets.pairs.images, main) if len(record.shards) else []
        held[main] = held_out(marks, data.holdout, seen_in(record, images, marks))
    return sets.holding_out(held)


def _digest(sets: TrainingSets) -> str:
    digest = hashlib.sha256(sets.rows_digest().encode())
    for part in (sets.pairs, sets.val, sets.links, sets.stream):
        if part and part.marks is not None:
            digest.update(part.marks.tobytes())
    return digest.hexdigest()


def _parts(sets: TrainingSets, data: PairDataConfig) -> list[Part]:
    counts = np.bincount(sets.source_of_row, minlength=1 + len(data.sources)).tolist()
    starts = np.cumsum([0, *counts]).tolist()
    if sets.stream:
        starts[0], counts[0] = starts[-1], len(sets.stream)
    weights = [None, *(source.weight for source in data.sources.values())]
    sources = [source for source in zip(starts, counts, weights, strict=False) if source[1]]
    left = 1 - sum(weight or 0 for _, _, weight in sources)
    unweighted = sum(count for _, count, weight in sources if weight is None)
    return [Part(start, count, weight or left * count / unweighted) for start, count, weight in sources]
