"""What a run keeps of its teacher once that is unloaded: its projections, and its features on disk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.training.frozen.cache import FeatureFile
from queuepretrain.training.teacher.views import StoredViews


@dataclass(frozen=True)
class Lessons:
    """An item that the teacher has not seen, or could not read, gives zeros."""

    name: str
    mark: str  # changes with the teacher's weights
    views: StoredViews
    files: dict[str, FeatureFile]  # "image"; "text" if it reads texts
    projections: dict[str, nn.Module]  # by side, on the CPU

    def vectors(self, side: str, keys: Sequence[bytes], numbers: Sequence[int] | None = None) -> Tensor:
        """Unit vectors [n, T]. `numbers` choose each image's view; without them, its views are averaged."""
        file = self.files[side]
        pooled = np.full((len(keys), file.width), np.nan, np.float32)
        for place, views in enumerate(file.get(keys)):
            if len(views):
                pooled[place] = views[numbers[place]] if numbers else views.mean(0)
        with torch.no_grad():
            vectors = functional.normalize(self.projections[side](torch.from_numpy(pooled)), dim=1)
        return torch.where(vectors.isfinite().all(1, keepdim=True), vectors, 0)
