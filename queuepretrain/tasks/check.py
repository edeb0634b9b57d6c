"""What fine-tuning would read from a set, and what is wrong with it."""

from typing import Any

from queuepretrain.config.finetuning import AnnotatedDataConfig, TaskName
from queuepretrain.data.clips import decoding_problems
from queuepretrain.data.skips import Skips
from queuepretrain.tasks.choice import task_named
from queuepretrain.tasks.splits import read_parts


def check_annotated(task: TaskName, data: AnnotatedDataConfig) -> dict[str, Any]:
    """Decodes every image. `val_images` counts `data.val` or the set's own validation part, never a held-out slice."""
    skips = Skips(quiet=True)
    splits = read_parts(task_named(task), data, skips, "train" if data.val else "train and val")
    val = splits.val.images if splits.val else []
    opened = [image for image, mark in zip(splits.train.images + val, splits.marks, strict=True) if mark]
    for problem in decoding_problems(list(dict.fromkeys(opened))):
        skips.add(problem)
    problems = list(skips.lost)
    if shared := splits.count_shared():
        problems.append(f"{shared} validation images are also in the training set")
    return {
        "layout": " and ".join(skips.layouts),
        "images": splits.train.image_count,
        "val_images": len(set(val)),
        "classes": splits.train.classes,
        "unreadable_images": skips.count,
        "left_out": skips.omissions(),
        "notes": skips.notes,
        "problems": problems,
    }
