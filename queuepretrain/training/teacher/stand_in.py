"""A teacher's lessons with no teacher, for trial steps that only measure memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.training.teacher.lessons import Lessons
from queuepretrain.training.teacher.views import StoredViews

WIDEST = 1536  # DINOv2's giant


class RandomLessons(Lessons):
    """As wide as any usual teacher's."""

    @classmethod
    def like(cls, config: PretrainConfig, student: ImageTower, has_texts: bool) -> "RandomLessons":
        files: dict[str, Any] = dict.fromkeys(["image", "text"] if has_texts else ["image"])
        patches = student.backbone.patch_embed.num_patches if student.patch_size else 1
        return cls("", "", StoredViews.of(config), files, {}, patches)

    def vectors(self, side: str, keys: Sequence[bytes], numbers: Sequence[int] | None = None) -> Tensor:
        return functional.normalize(torch.randn(len(keys), WIDEST))

    def patches(self, keys: Sequence[bytes], numbers: Sequence[int]) -> Tensor:
        return torch.ones(len(keys), self.patches_a_view, WIDEST, dtype=torch.float16)
