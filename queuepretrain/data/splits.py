"""What a pretraining run trains and validates on, from all of its sources."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from queuepretrain.config.data import PairDataConfig
from queuepretrain.config.derived import derive_pretraining
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.order import Part
from queuepretrain.data.clicks.links import Links
from queuepretrain.data.clips import mostly_clips
from queuepretrain.data.fingerprints import Fingerprints
from queuepretrain.data.history import format_1_digest, refuse_format_1, seen_in, sets_of_format_1, trained_on
from queuepretrain.data.holdout import MAX_HELD_OUT_IMAGES, TrainedOn, held_out
from queuepretrain.data.pairs import Pairs, taken
from queuepretrain.data.pretraining.sets import TrainingSets, read_sets
from queuepretrain.data.pretraining.shares import by_kind
from queuepretrain.data.pretraining.uncaptioned import NO_TEXT, has_text
from queuepretrain.data.shards.stream import ShardStream
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

if TYPE_CHECKING:
    from queuepretrain.data.tokenizer import Tokenizer

CAPTIONS_MEASURED = 2000
LEAST_SHARE_OF_PAIRS = 8  # one in this many of a batch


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
    uncaptioned: Pairs | None = None  # for a teacher; it shares its list of images with `train`
    uncaptioned_parts: list[Part] = field(default_factory=list)

    @property
    def samples(self) -> int:
        return sum(part.count for part in self.parts + self.uncaptioned_parts) or len(self.links or ())

    @property
    def validates_texts(self) -> bool:
        return bool(self.val and any(self.val.texts))

    def derive(self, config: PretrainConfig) -> PretrainConfig:
        """`config` with the settings that follow from this data."""
        return derive_pretraining(config, self.samples, self.has_clips, len(self.uncaptioned or ()))

    def batch_shares(self, batch_size: int) -> tuple[int, int]:
        """How many pairs and how many uncaptioned images make a batch. A few pairs are needed to contrast."""
        if not (self.parts and self.uncaptioned):
            return (0, batch_size) if self.uncaptioned else (batch_size, 0)
        share = sum(part.share for part in self.parts)
        pairs = max(2, batch_size // LEAST_SHARE_OF_PAIRS, min(round(share * batch_size), batch_size - 1))
        return pairs, max(1, batch_size - pairs)

    @property
    def has_clips(self) -> bool:
        return mostly_clips(self.train.images or (self.links.images if self.links else []))

    def report(self, tokenizer: "Tokenizer") -> None:
        """Say what was read, as a run starts."""
        alone = len(self.uncaptioned or ())
        extent = ", streamed" if self.stream else f" of {len(self.train.images) - alone} images"
        facts = [f"{self.samples - alone} training pairs{extent}"] if self.parts else []
        if self.links:
            facts = [f"{len(self.train)} query-image clicks", f"{len(self.links)} links between images"]
        if alone:
            facts.append(f"{alone} images with no caption")
        if self.val and not self.validates_texts:
            facts.append(f"{len(self.val.images)} validation images ({self.val_origin})")
        elif self.val:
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
    record = trained_on(config.init).joined(trained_on(config.teacher.model))  # a student learns what its teacher saw
    digest = format_1_digest(config.out)
    if digest is None:
        sets = read_sets(data, clicks, skips, taught=config.takes_uncaptioned)
        origin = "data.val" if data.val else "the set's own" if sets.val else "held out"
        sets = _cut_by_content(sets, data, record)
        digest = _digest(sets)
    elif found := sets_of_format_1(data, clicks, digest, skips):
        sets, origin = found, "as the run began"
    else:
        read_sets(data, clicks, skips)  # a fault in the data is the likelier cause
        refuse_format_1(config.out)
    train, parts, uncaptioned, uncaptioned_parts = by_kind(sets, data)
    val, record = _to_validate(sets.val, bool(parts or sets.links)), sets.added_to(record)
    splits = Splits(
        train, val, skips, parts, sets.stream, sets.links, origin, record, digest, uncaptioned, uncaptioned_parts
    )
    _check(splits, config)
    return splits


def _check(splits: Splits, config: PretrainConfig) -> None:
    train, name = splits.train, config.data.train
    if splits.uncaptioned and not len(train):
        if config.objective != "contrastive":
            raise UserError(f"{name} has no captions, which objective={config.objective} needs")
        if len(splits.uncaptioned) < 2:
            raise UserError(f"{name} needs at least two different images")
        splits.skips.note("with no captions, only the image tower learns: the model will not match images with texts")
    elif (len(train) or not splits.links) and not (len(train) and np.ptp(train.rows, axis=0).all()):
        raise UserError(f"{name} needs at least two different images and captions to contrast")
    elif config.teacher.model and not len(train):
        raise UserError(f"a teacher needs a click log with text queries, and {name} has none")


def _cut_by_content(sets: TrainingSets, data: PairDataConfig, record: TrainedOn) -> TrainingSets:
    held = np.zeros(len(sets.marks), bool)
    if sets.val and sets.val.marks is not None:
        if seen := int(seen_in(record, sets.val.images, sets.val.marks).sum()):
            sets.skips.note(f"init or the teacher was trained on {seen} validation images, which flatters the recall")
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


def _to_validate(val: Pairs | None, learns_texts: bool) -> Pairs | None:
    """Its pairs, if it has any and the model learns texts. Else its images, which are compared with the teacher's."""
    if val is None:
        return None
    captioned = has_text(val)
    if learns_texts and captioned.any():
        return val if captioned.all() else val.select(captioned)
    return replace(Pairs.of(val.images, [NO_TEXT] * len(val.images)), marks=val.marks)
