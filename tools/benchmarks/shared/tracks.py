"""The benchmark tracks: towers, budgets and tables, the same for both toolkits."""

import csv
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BATCH_SIZE = 32
TUNING_IMAGES = 800


@dataclass(frozen=True)
class Track:
    preset: str
    image_model: str
    image_size: int
    text_model: str
    embed_dim: int
    pretrained: bool
    pairs: int  # the peer's budget
    image_options: dict[str, Any] = field(default_factory=dict)
    text_options: dict[str, Any] = field(default_factory=dict)
    decoder: dict[str, int] = field(default_factory=dict)  # CoCa's `layers` that read the image, and `queries`

    @property
    def words(self) -> list[str]:
        """For `pretrain`. A preset may have a better text tower than the one that both toolkits get here."""
        return [self.preset, f"text.model={self.text_model}"]


TRACKS = {
    "scratch": Track(
        "micro", "deit_tiny_distilled_patch16_224", 64, "FacebookAI/roberta-base", 128, False, 30_976,
        {"depth": 4},
        {"num_hidden_layers": 2, "hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768},
    ),
    "pretrained": Track(
        "tiny", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 112, "distilbert/distilroberta-base", 256, True, 6_000
    ),
}  # fmt: skip


def read_pairs(table: Path) -> list[tuple[str, str]]:
    return [(row["image"], row["caption"]) for row in read_records(table)]


def read_records(table: Path) -> list[dict[str, str]]:
    """Every column, with `image` as an absolute path."""
    with table.open(newline="", encoding="utf-8") as file:
        return [row | {"image": str((table.parent / row["image"]).resolve())} for row in csv.DictReader(file)]


def write_rows(table: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Path:
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(itertools.chain([header], rows))
    return table


def write_pairs(table: Path, pairs: list[tuple[str, str]]) -> Path:
    return write_rows(table, ("image", "caption"), pairs)


def write_sample(table: Path, pairs: list[tuple[str, str]], steps: int) -> Path:
    """Enough for `steps` batches, spread evenly over `pairs`."""
    count = steps * BATCH_SIZE
    return write_pairs(table, pairs[:: len(pairs) // count][:count])


def track_pairs(data: Path, tuning: bool) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Those to train on and those to score. With `tuning`, both come from train.csv and val.csv is not read."""
    train = read_pairs(data / "train.csv")
    if not tuning:
        return train, read_pairs(data / "val.csv")
    held = set(random.Random(0).sample(sorted(dict(train)), TUNING_IMAGES))
    return [p for p in train if p[0] not in held], [p for p in train if p[0] in held]


def first_captions(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return list(dict(reversed(pairs)).items())


def track_tables(track: Track, data: Path, work: Path, tuning: bool) -> tuple[Path, Path]:
    """The training and scoring tables."""
    train, val = track_pairs(data, tuning)
    if track.pretrained:  # one caption a photo, so that the budget is one epoch
        train = first_captions(train)
        train = random.Random(0).sample(train, min(track.pairs, len(train)))
    stem = f"{data.name}-{track.preset}-{'tuning' if tuning else 'report'}"
    return write_pairs(work / f"{stem}-train.csv", train), write_pairs(work / f"{stem}-val.csv", val)
