"""torch loaders over a function that makes whole batches."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from queuepretrain.errors import UserError


class _Calls(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        try:
            return self.function(argument)
        except UserError as error:  # raised in a worker, its message would be buried in a traceback
            return {"error": str(error)}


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
    """An endless loader with an epoch's length. Lightning stores its position in checkpoints.

    Ranks take turns at one sequence of batches, so a step's samples do not depend on how many ranks share them.
    """

    def __init__(
        self, load: Callable[[Iterator[int]], DataLoader], steps_per_epoch: int, rank: int, ranks: int
    ) -> None:
        self.load, self.steps_per_epoch, self.rank, self.ranks = load, steps_per_epoch, rank, ranks
        self.step = 0
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self.steps_per_epoch):
            if self._batches is None:
                self._batches = iter(self.load(itertools.count(self.step * self.ranks + self.rank, self.ranks)))
            batch = next(self._batches)
            self.step += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step, self._batches = state["step"], None
