"""What each task needs of a set, for those that move data and must not import the tasks' models."""

from collections.abc import Callable
from typing import NamedTuple

from queuepretrain.config.data import ReadConfig
from queuepretrain.config.names import TaskName
from queuepretrain.data.annotations.tags.rows import tag_columns
from queuepretrain.data.sources.labels import labelled_columns, question_columns
from queuepretrain.data.tables import Column


class Needs(NamedTuple):
    columns: Callable[[ReadConfig], list[Column]] | None = None  # of its rows; None for a layout of boxes or masks
    masks: bool = False
    shard_roles: tuple[str, ...] = ()  # a .tar file whose images have one of these beside them is a shard


NEEDS: dict[TaskName, Needs] = {
    "classification": Needs(labelled_columns, shard_roles=("label",)),
    "multilabel": Needs(tag_columns, shard_roles=("label",)),
    "detection": Needs(),
    "segmentation": Needs(masks=True),
    "vqa": Needs(question_columns),
}
PRETRAINING_ROLES = ("text", "label")
