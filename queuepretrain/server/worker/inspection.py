"""Reads data as training will, so that a fault is reported before the job waits its turn."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import queuepretrain as qp
from queuepretrain.commands.finetune import derive_finetuning
from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import Settings
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.clips import decoding_problems
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.skips import Skips
from queuepretrain.data.splits import Splits, read_splits
from queuepretrain.server.limits import Limits, check_pixels, past_limit
from queuepretrain.server.offers import STARTS
from queuepretrain.server.plans import job_named
from queuepretrain.server.store import write_images
from queuepretrain.server.worker.archives import DECODED
from queuepretrain.server.worker.examples import about_annotated, about_pairs
from queuepretrain.tasks.splits import AnnotatedSplits, read_annotated_splits

PROBLEMS_SHOWN = 20
NOTHING_HELD_OUT = (
    "no image could be held out for scoring: there are too few that its start or teacher has not been trained on"
)


class JobData(NamedTuple):
    splits: Splits | AnnotatedSplits
    config: PretrainConfig | FinetuneConfig  # with the settings that follow from the data


def read_data(settings: Settings) -> JobData:
    if settings.get("task"):
        tuning = qp.finetune_config(**settings)
        annotated = read_annotated_splits(tuning)
        return JobData(annotated, derive_finetuning(tuning, annotated.train))
    config = qp.pretrain_config(None, **settings)
    splits = read_splits(config)
    return JobData(splits, splits.derive(config))


class Inspector:
    """It works in the current folder. An image is decoded once, however many ways the data is read."""

    def __init__(self, limits: Limits, earlier: Path | None) -> None:
        """`earlier` is the folder in which these same files were last inspected."""
        self.limits, self._sound, self._here = limits, set[str](), os.getcwd()
        if earlier:
            with suppress(FileNotFoundError):
                self._sound = set(json.loads((earlier / DECODED).read_bytes()))

    def check_job(self, settings: Settings) -> dict[str, Any]:
        """Also lists the job's images in its folder."""
        data = read_data(settings)
        if (steps := data.config.train.steps or 0) > self.limits.steps:
            raise past_limit(f"this run has {steps} steps,", "steps", self.limits)
        if data.config.data.holdout and not data.splits.val and any(job_named(settings.get(key)) for key in STARTS):
            data.splits.skips.note(NOTHING_HELD_OUT)
        facts = self.facts(data)
        write_images(Path.cwd(), _images_of(data.splits))
        return facts | {"steps": steps}

    def facts(self, data: JobData) -> dict[str, Any]:
        skips = data.splits.skips
        self._decode(_images_of(data.splits), skips)
        match data:
            case Splits() as pairs, PretrainConfig() as config:
                about = about_pairs(pairs, config)
            case AnnotatedSplits() as annotated, FinetuneConfig() as tuning:
                about = about_annotated(annotated, tuning)
        return about | {
            "layout": " and ".join(skips.layouts),
            "notes": skips.remarks(),
            "skipped_images": skips.count,
            "problems": list(skips.lost)[:PROBLEMS_SHOWN],
        }

    def _decode(self, images: list[ImageFile], skips: Skips) -> None:
        fresh = [image for image in images if str(image).removeprefix(self._here) not in self._sound]
        check_pixels(fresh, self.limits)
        problems = list(decoding_problems(fresh))
        skips.add_all(problems)
        # A problem starts with the name of its image, or of a frame in its folder.
        named = {problem[:end] for problem in problems for end, mark in enumerate(problem) if mark in ":/\\"}
        self._sound |= {str(image).removeprefix(self._here) for image in fresh if str(image) not in named}

    def remember(self) -> None:
        Path(DECODED).write_text(json.dumps(list(self._sound)))


def _images_of(splits: Splits | AnnotatedSplits) -> list[ImageFile]:
    parts = [splits.train, splits.val, *((splits.uncaptioned, splits.links) if isinstance(splits, Splits) else ())]
    return list(dict.fromkeys(image for part in parts if part for image in part.images))
