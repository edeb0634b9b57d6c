"""A label for each image, or a question and its answer, from any source of rows."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from queuepretrain.data import tables
from queuepretrain.data.annotations.class_names import (
    ClassNames,
    classes_among,
    joined_classes,
    refuse_several_labels,
    share_a_class,
)
from queuepretrain.data.annotations.sets import Annotated, LabelSpace, Request
from queuepretrain.data.refs import ImageFile
from queuepretrain.data.sources.base import Source
from queuepretrain.data.sources.labels import (
    Labelled,
    doubt_about_folders,
    labelled_columns,
    labelled_rows,
    question_columns,
)
from queuepretrain.data.sources.recognise import open_source, part_to_score, training_and_validation
from queuepretrain.errors import UserError

MAX_SHARE_WITH_TWO_LABELS = 0.1  # more is a table with a row for each of an image's labels
UNKNOWN_ANSWER = -1


class Question(NamedTuple):
    text: str
    answer: int  # UNKNOWN_ANSWER for one that the model cannot give


def sources_of(request: Request, columns: Sequence[tables.Column]) -> list[Source]:
    """The wanted part, and after it any validation part."""
    source = open_source(request.data, request.config, request.skips, columns)
    if request.wanted == "whole":
        return [source]
    if request.wanted == "score":
        return [part_to_score(source)]
    train, val = training_and_validation(source, request.wanted == "train and val")
    return [train, val] if val else [train]


def _read_parts[Rows](request: Request, columns: Sequence[tables.Column], read: Callable[[Source], Rows]) -> list[Rows]:
    wanted, *others = sources_of(request, columns)
    parts = [read(wanted)]
    for val in others:
        if any(val.rows().cells.get("label", [])):
            parts.append(read(val))
        else:
            request.skips.note("the part that would validate has no labels, and is not used")
    return parts


def read_labels(request: Request) -> list[Annotated[int]]:
    parts = _read_parts(request, labelled_columns(request.config), labelled_rows)
    if len(parts) > 1 and not share_a_class(parts[0].labels, parts[1].labels):  # as test/unknown/ does not
        request.skips.note("the part that would validate has none of the training part's classes, and is not used")
        del parts[1]
    if not request.space.classes:
        _check_one_label_each(parts[0], request)
        if request.wanted != "whole" and (doubt := doubt_about_folders(parts[0])):
            advice = "If they are parts, name them as data.train and data.val; if classes, list them in data.classes"
            raise UserError(f"{request.data}: {doubt}. {advice}")
    classes = request.space.classes or _declared(parts) or classes_among([part.labels for part in parts], request.skips)
    names, found = ClassNames(classes), []
    for images, labels, _ in parts:
        example = dict(zip(reversed(labels), reversed(images), strict=True))
        index_of = {label: names.index(label, f"{request.data} ({image})") for label, image in example.items()}
        request.skips.total += len(images)
        found.append(Annotated(LabelSpace(names.names), images, [index_of[label] for label in labels]))
    return found


def _declared(parts: Sequence[Labelled]) -> list[str]:
    return joined_classes([part.classes for part in parts]) if parts[0].classes else []


def _check_one_label_each(part: Labelled, request: Request) -> None:
    rows = list(zip(part.images, part.labels, strict=True))
    if part.classes or all(isinstance(image, str) and label in Path(image).parts for image, label in rows):
        return  # a folder's name is one class, whatever it says
    refuse_several_labels(part.labels, request.data)
    labels_of = defaultdict(set)
    for image, label in rows:
        if isinstance(image, str):
            labels_of[image].add(label.casefold())
    several = [image for image, labels in labels_of.items() if len(labels) > 1]
    if len(several) > max(1, MAX_SHARE_WITH_TWO_LABELS * len(labels_of)):
        raise UserError(
            f"{request.data}: {len(several)} images have several labels on rows of their own, as {several[0]} has, "
            "which needs task=multilabel"
        )
    if several:
        request.skips.note(f"{len(several)} images have two different labels, as {several[0]} has")


def read_questions(request: Request) -> list[Annotated[Question]]:
    parts = _read_parts(request, question_columns(request.config), _question_rows)
    answers = request.space.classes or sorted({answer for _, _, answer in parts[0]})
    index_of, found = {answer: index for index, answer in enumerate(answers)}, []
    for rows in parts:
        questions = [Question(text, index_of.get(answer, UNKNOWN_ANSWER)) for _, text, answer in rows]
        found.append(Annotated(LabelSpace(list(index_of)), [image for image, _, _ in rows], questions))
        request.skips.total += found[-1].image_count
    return found


def _question_rows(source: Source) -> list[tuple[ImageFile, str, str]]:
    """Those with all three cells. Answers that differ only in case, spacing or Unicode form are one answer."""
    rows = source.rows()
    if not (rows.images and rows.texts and "label" in rows.cells):
        raise UserError(f"{source} has no questions: task=vqa takes a table of image, question and answer")
    if not all(isinstance(cell, str) for cell in [*rows.texts, *rows.cells["label"]]):
        raise UserError(f"{source}: a row must have one question and one answer, not a list")
    answers = [" ".join(unicodedata.normalize("NFC", answer).lower().split()) for answer in rows.cells["label"]]
    whole = [row for row in zip(rows.images, map(tables.clean_caption, rows.texts), answers, strict=True) if all(row)]
    if not whole:
        raise UserError(f"{source} has no row with an image, a question and an answer")
    source.reading.skips.leave_out("rows with no image, question or answer", len(rows) - len(whole))
    return whole
