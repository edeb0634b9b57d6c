"""The same fine-tuning from several starts, scored on the same validation images."""

import gc
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.config.loader import Settings
from queuepretrain.data.annotations.sets import Annotated
from queuepretrain.errors import UserError
from queuepretrain.formats.choice import starting_encoder
from queuepretrain.inference.evaluation.exam import Detail, Queries
from queuepretrain.inference.evaluation.finetuned import FinetunedExam
from queuepretrain.inference.evaluation.results import described_difference
from queuepretrain.inference.predictor import Predictor
from queuepretrain.metrics.bootstrap import mean_differences
from queuepretrain.models.description import ImageDescription
from queuepretrain.models.folder import ModelFolder
from queuepretrain.training.run import Run

RANDOM = "random"
LONGEST_NAME = 80


class Start(TypedDict):
    init: str
    encoder: str
    scores: dict[str, float]  # means over the seeds
    spread: float | None  # the main score's standard deviation over the seeds
    difference: dict[str, Any] | None  # of the main score, from the first start's
    runs: list[str]


class Comparison(TypedDict):
    score: str  # the task's main one
    images: int
    starts: list[Start]
    best: str


class Scored(NamedTuple):
    run: Run
    encoder: str
    queries: Queries


def folder_names(inits: Sequence[str]) -> list[str]:
    """After each one's last name, so that a start can be added or dropped and the others' runs are found again."""
    names: list[str] = []
    for init in inits:
        steps = [step for step in Path(init).parts if step not in ("model", "checkpoints", "best")] or ["model"]
        name = plain = re.sub(r"[^\w.-]+", "_", steps[-1]).strip(".")[:LONGEST_NAME]
        while name.casefold() in map(str.casefold, names):
            name = f"{plain}_{len(names) + 1}" if name == plain else f"{name}_"
        names.append(name)
    return names


def pretrained_towers(inits: Sequence[str]) -> list[ImageDescription]:
    """Each is loaded now, so that a wrong name does not wait for the runs before it."""
    return [starting_encoder(init, EncoderConfig()).description for init in inits if init != RANDOM]


def untrained_twin(tower: ImageDescription, keeps_size: bool) -> Settings:
    """The settings that make `init=random` this very architecture."""
    options = {f"image.options.{key}": value for key, value in tower.options.items() if key != "img_size"}
    size = {"image.height": tower.size[0], "image.width": tower.size[1]} if keeps_size else {}
    return {"image.model": tower.architecture, **options, **size}


def scored(run: Run, val: Annotated[Any], device: str) -> Scored:
    gc.collect()  # the trainer's copy of the model goes first
    model = Predictor(ModelFolder(run), device)
    outcome = FinetunedExam.of_annotated(model.description, val).score(model, Detail(queries=True, mistakes=False))
    assert outcome.queries
    image = model.description.image
    return Scored(run, f"{image.architecture}, {image.size[1]}x{image.size[0]}", outcome.queries)


def compared(seeds_of: dict[str, list[Scored]], main_score: str) -> Comparison:
    first, starts = next(iter(seeds_of.values())), list[Start]()
    for init, seeds in seeds_of.items():
        if not all(np.array_equal(seed.queries.scored, first[0].queries.scored) for seed in seeds):
            raise UserError("the models could not read the same validation images: see `data check`")
        ours, theirs = ([seed.queries.tally for seed in group] for group in (seeds, first))
        each = [tally.scores() for tally in ours]
        difference = None if seeds is first else mean_differences(ours, theirs, first[0].queries.clusters)[main_score]
        start = Start(
            init=init,
            encoder=seeds[0].encoder,
            scores={name: statistics.fmean(scores[name] for scores in each) for name in each[0]},
            spread=statistics.stdev(scores[main_score] for scores in each) if len(each) > 1 else None,
            difference=described_difference(difference) if difference else None,
            runs=[str(seed.run.path) for seed in seeds],
        )
        starts.append(start)
    best = max(starts, key=lambda start: start["scores"][main_score])
    return Comparison(score=main_score, images=int(first[0].queries.scored.sum()), starts=starts, best=best["init"])
