"""What fine-tuning would read from a set, and what is wrong with it."""

from typing import Any

from queuepretrain.config.finetuning import AnnotatedDataConfig
from queuepretrain.config.names import TaskName
from queuepretrain.data.clips import decoding_problems
from queuepretrain.data.layout.parts import NoTrainingPartError
from queuepretrain.data.skips import Skips
from queuepretrain.tasks.choice import task_named
from queuepretrain.tasks.splits import read_parts


def check_annotated(task: TaskName, data: AnnotatedDataConfig) -> dict[str, Any]:
    """Decodes every image. `val_images` counts `data.val` or the set's own validation part, never a held-out slice."""
    skips = Skips(quiet=True)
    try:
        with skips.attempt():
            splits = read_parts(task_named(task), data, skips, "train" if data.val else "train and val")
        train, val = splits.train.images, splits.val.images if splits.val else []
    except NoTrainingPartError as error:
        if data.val:
            raise
        splits = read_parts(task_named(task), data, skips, "score")
        train, val = [], splits.train.images
        skips.note(str(error))
    opened = [image for image, mark in zip(train + val, splits.marks, strict=True) if mark]
    for problem in decoding_problems(list(dict.fromkeys(opened))):
        skips.add(problem)
    problems = list(skips.lost)
    if shared := splits.count_shared():
        problems.append(f"{shared} validation images are also in the training set")
    return {
        "layout": " and ".join(skips.layouts),
        "images": len(set(train)),
        "val_images": len(set(val)),
        "classes": splits.train.classes,
        "unreadable_images": skips.count,
        "left_out": skips.omissions(),
        "notes": skips.notes,
        "problems": problems,
    }
