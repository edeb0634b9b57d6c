"""Which samples each step sees: a function of the seed and the step, so that a resumed run sees the same."""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def rows_of_step(step: int, batch_size: int, count: int, seed: int) -> list[int]:
    """Batches run on across epochs, so all are full and each row is seen once an epoch."""
    places = (divmod(place, count) for place in range(step * batch_size, (step + 1) * batch_size))
    return [int(_permutation(count, seed, epoch)[place]) for epoch, place in places]


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        return self.function(argument)


def _unchanged(batch: Any) -> Any:
    return batch


def batch_loader(make_batch: Callable[[Any], Any], arguments: Any, workers: int, pin: bool) -> DataLoader:
    """`make_batch` of each argument, in order, ahead of time if there are workers."""
    return DataLoader(
        _Calls(make_batch),
        batch_size=None,
        sampler=arguments,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin,
        generator=torch.Generator(),  # leaves the global random state alone
    )


class StepLoader:
    """An endless loader with an epoch's length. Lightning stores its position in checkpoints."""

    def __init__(self, make_batch: Callable[[int], Any], steps_per_epoch: int, workers: int, pin: bool) -> None:
        self.make_batch, self.steps_per_epoch, self.workers, self.pin = make_batch, steps_per_epoch, workers, pin
        self.step = 0
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self.steps_per_epoch):
            if self._batches is None:
                self._batches = iter(batch_loader(self.make_batch, itertools.count(self.step), self.workers, self.pin))
            batch = next(self._batches)
            self.step += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step, self._batches = state["step"], None
