"""The exam that fits a model and a data set, or two models and a data set."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.config.generation import GenerationConfig
from queuepretrain.config.loader import validate
from queuepretrain.errors import NoCaptionsError, UserError
from queuepretrain.extras import require
from queuepretrain.inference.evaluation.exam import Exam
from queuepretrain.inference.evaluation.finetuned import FinetunedExam
from queuepretrain.inference.evaluation.groups import NoGroupsError
from queuepretrain.inference.evaluation.labels import ZeroShotExam
from queuepretrain.inference.evaluation.retrieval import RetrievalExam
from queuepretrain.models.description import CoCaDescription, Description, DualEncoderDescription, FinetunedDescription


class Asked(NamedTuple):
    data: Data
    config: ReadConfig
    by: str | None
    templates: Sequence[str] | None
    beams: int | None


def exams_for(models: Sequence[tuple[str, Description]], asked: Asked) -> list[Exam]:
    """One for each model, by its name and description. They all have the same rows."""
    compared = len(models) > 1
    for name, model in models:
        if isinstance(model, DualEncoderDescription) and model.images_only and (compared or asked.by is not None):
            raise UserError(f"{name} compares images only: --against and --by need recall or accuracy from texts")
    encoders = [model for _, model in models if isinstance(model, DualEncoderDescription)]
    if len(encoders) == len(models):
        return [_encoders_exam(encoders, asked)] * len(models)
    if compared:
        _check_comparable(*models)
    return [
        FinetunedExam.read(model, asked.data, asked.config, asked.by)
        if isinstance(model, FinetunedDescription)
        else ZeroShotExam(asked.data, asked.config, asked.by, asked.templates)
        for _, model in models
    ]


def _encoders_exam(encoders: list[DualEncoderDescription], asked: Asked) -> Exam:
    data, config, by, templates, beams = asked
    if config.label_column or templates or encoders[0].images_only:
        return ZeroShotExam(data, config, by, templates)
    try:
        exam = RetrievalExam.read(data, config, by, beams)
    except NoCaptionsError as no_captions:
        try:
            return ZeroShotExam(data, config, by, templates)
        except NoGroupsError:
            raise
        except UserError:
            raise no_captions from None
    if any(isinstance(encoder, CoCaDescription) for encoder in encoders):
        require("pycocoevalcap", "captions")
        validate(GenerationConfig, exam.generation)
    return exam


def _check_comparable(first: tuple[str, Description], second: tuple[str, Description]) -> None:
    (name, model), (other_name, other) = first, second
    if model.task != other.task and {model.task, other.task} != {"retrieval", "classification"}:
        raise UserError(
            f"{name} is a {model.task} model and {other_name} is a {other.task} model: --against takes two of one "
            "task, or a classifier and a pretrained model"
        )
    if _averaged_classes(model) != _averaged_classes(other):
        raise UserError(f"{name} and {other_name} do not have the same classes, so their scores do not compare")


def _averaged_classes(model: Description) -> set[tuple[str, int | None]] | None:
    """With their values in masks. None for a model that is scored by its accuracy."""
    if not isinstance(model, FinetunedDescription) or model.task in ("classification", "vqa"):
        return None
    return set(zip_longest(model.classes, model.mask_values or []))
