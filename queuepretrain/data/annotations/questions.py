"""A table of images, questions and answers."""

from pathlib import Path
from typing import NamedTuple

from queuepretrain.config.data import ReadConfig
from queuepretrain.data import tables
from queuepretrain.data.sources.rows import resolve_images
from queuepretrain.errors import UserError


class Question(NamedTuple):
    text: str
    answer: int  # -1 for one that the model cannot give


def read_questions(source: Path, config: ReadConfig) -> list[tuple[str, str, str]]:
    """Rows with all three cells. Answers that differ only in case or spacing are one answer."""
    if not source.is_file():
        raise UserError(f"{source} is not a file: task=vqa takes a table of image, question and answer")
    columns = [
        tables.image_column(config.image_column),
        tables.Column("text", ("question", "questions", "query", "text"), config.text_column),
        tables.Column("label", ("answer", "answers", "label"), config.label_column),
    ]
    table = tables.read_table(source, columns, config.encoding)
    if not all(isinstance(cell, str) for cell in table["text"] + table["label"]):
        raise UserError(f"{source}: a row must have one question and one answer, not a list")
    answers = [" ".join(answer.lower().split()) for answer in table["label"]]
    rows = zip(
        resolve_images(table["image"], source, config.image_root),
        map(tables.clean_caption, table["text"]),
        answers,
        strict=True,
    )
    if whole := [row for row in rows if all(row)]:
        return whole
    raise UserError(f"{source} has no row with an image, a question and an answer")
