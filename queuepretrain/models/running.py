"""Running a network without gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from queuepretrain.models.fast.int8 import Int8Weights
from queuepretrain.models.fast.switch import inference_route
from queuepretrain.models.hardware import autocast


class Inference:
    """`with inference():` runs networks without gradients. Keep one for many batches: it holds prepared weights."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._mode = inference_route(device, dtype)

    def calibrate(self, run: Callable[[], object]) -> None:
        """For int8, `run` shows a network some ordinary inputs."""
        if isinstance(self._mode, Int8Weights):
            self._mode.observe(run)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with torch.no_grad(), autocast(self.device, self.dtype), self._mode:
            yield
