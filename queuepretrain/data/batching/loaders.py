"""torch loaders over a function that makes whole batches."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from queuepretrain.data.batching.workers import exit_notice, settle_in, start_method, starting_workers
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


class WorkerLoader(DataLoader):
    """Its workers serve every pass, until it is closed or dropped."""

    def __iter__(self) -> Any:
        with starting_workers():
            batches: Any = super().__iter__()
        for worker in batches._workers:  # torch ends one that is slow to leave with SIGTERM, which ours ignore
            worker.terminate = worker.kill
        return batches

    def close(self) -> None:
        batches: Any = self._iterator
        if batches is not None:
            batches._shutdown_workers()
            self._iterator = None


def batch_loader(make_batch: Callable[[Any], Any], arguments: Any, workers: int, pin: bool) -> DataLoader:
    """`make_batch` of each argument, in order, ahead of time if there are workers."""
    options: dict[str, Any] = {"batch_size": None, "sampler": arguments, "collate_fn": _unchanged, "pin_memory": pin}
    options["generator"] = torch.Generator()  # leaves the global random state alone
    if not workers:
        return DataLoader(_Calls(make_batch), **options)
    return WorkerLoader(
        _Calls(make_batch),
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context=start_method(),
        worker_init_fn=partial(settle_in, exit_notice(os.getpid())),
        **options,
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
        self._loader: DataLoader | None = None
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self.steps_per_epoch):
            if self._batches is None:
                self._loader = self.load(itertools.count(self.step * self.ranks + self.rank, self.ranks))
                self._batches = iter(self._loader)
            batch = next(self._batches)
            self.step += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step, self._batches = state["step"], None
