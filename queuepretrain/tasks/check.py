"""What fine-tuning would read from a set."""

from typing import Any

from queuepretrain.config.finetuning import AnnotatedDataConfig, FinetuneConfig, TaskName
from queuepretrain.tasks.splits import read_annotated_splits


def check_annotated(task: TaskName, data: AnnotatedDataConfig) -> dict[str, Any]:
    splits = read_annotated_splits(
        FinetuneConfig(task=task, init="random", data=data.model_copy(update={"holdout": 0}))
    )
    return {
        "images": len(set(splits.train.images)),
        "val_images": len(set(splits.val.images)) if splits.val else 0,
        "classes": splits.train.classes,
        "unreadable_images": splits.skips.count,
        "problems": list(splits.skips.lost),
    }
