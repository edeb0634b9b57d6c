"""A teacher's lessons with no teacher, for trial steps that only measure memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.training.teacher.lessons import Lessons
from queuepretrain.training.teacher.views import StoredViews

WIDEST = 1536  # DINOv2's giant


class RandomLessons(Lessons):
    """As wide as any usual teacher's."""

    @classmethod
    def like(cls, config: PretrainConfig, has_texts: bool) -> "RandomLessons":
        files: dict[str, Any] = dict.fromkeys(["image", "text"] if has_texts else ["image"])
        return cls("", "", StoredViews.of(config), files, {})

    def vectors(self, side: str, keys: Sequence[bytes], numbers: Sequence[int] | None = None) -> Tensor:
        return functional.normalize(torch.randn(len(keys), WIDEST))
