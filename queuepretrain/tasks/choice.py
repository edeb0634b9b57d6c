"""A task from its name."""

from typing import assert_never

from queuepretrain.config.names import TaskName
from queuepretrain.tasks.base import AnyTask
from queuepretrain.tasks.classification import Classification
from queuepretrain.tasks.detection import Detection
from queuepretrain.tasks.multilabel import MultiLabel
from queuepretrain.tasks.segmentation import Segmentation
from queuepretrain.tasks.vqa import QuestionAnswering


def task_named(name: TaskName) -> AnyTask:
    match name:
        case "classification":
            return Classification()
        case "multilabel":
            return MultiLabel()
        case "detection":
            return Detection()
        case "segmentation":
            return Segmentation()
        case "vqa":
            return QuestionAnswering()
    assert_never(name)
