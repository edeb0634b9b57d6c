"""Running a network without gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from queuepretrain.models.fast.switch import inference_route
from queuepretrain.models.hardware import autocast


class Inference:
    """`with inference():` runs networks without gradients. Keep one for many batches: it holds prepared weights."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._mode = inference_route(device, dtype)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with torch.no_grad(), autocast(self.device, self.dtype), self._mode:
            yield
