"""What every data module here shares: loaders that suit the device and the ranks, and the count of lost images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from queuepretrain.config.schema import LoopConfig
from queuepretrain.data.batching.loaders import StepLoader, WorkerLoader, batch_loader
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.batching.workers import default_workers
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError


class CountingDataModule(pl.LightningDataModule):
    def __init__(self, skips: Skips, workers: int | None, loop: LoopConfig) -> None:
        super().__init__()
        self.skips, self.workers, self.loop = skips, workers, loop
        self._with_workers: WeakSet[WorkerLoader] = WeakSet()

    @property
    def place(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def loader(self, make_batch: Callable[[Any], Any], arguments: Any) -> DataLoader:
        """On a CPU, workers would take cores from the model."""
        device = self.trainer.strategy.root_device.type if self.trainer else "cpu"
        default = 0 if device == "cpu" else default_workers(self.loop.devices)
        loader = batch_loader(
            make_batch, arguments, default if self.workers is None else self.workers, device == "cuda"
        )
        if isinstance(loader, WorkerLoader):
            self._with_workers.add(loader)
        return loader

    def end_workers(self) -> None:
        for loader in self._with_workers:
            loader.close()

    def counted_loader(self, make_batch: Callable[[Any], Batch], plan: Sequence[Any]) -> "CountedLoader":
        return CountedLoader(self.loader(make_batch, plan), self.skips)

    def step_loader(self, make_batch: Callable[..., Batch], samples: int) -> "TrainingLoader":
        """`make_batch(step, batch_size, seed)`, for each of this rank's steps."""
        return TrainingLoader(self, make_batch, samples)

    def shared_loader(self, make_batch: Callable[[Any], Batch], plan: Sequence[Any], nothing: Any) -> "CountedLoader":
        """This rank's turns of `plan`, padded with the argument for an empty batch so that no rank waits."""
        rank, ranks = self.place
        return self.counted_loader(make_batch, [*plan, *[nothing] * (-len(plan) % ranks)][rank::ranks])

    def state_dict(self) -> dict[str, Any]:
        return {"lost": self.skips.lost}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skips.lost |= state_dict["lost"]


class TrainingLoader(StepLoader):
    """A data module's training batches. It names its `data`, from which a module may prepare its start."""

    def __init__(self, data: CountingDataModule, make_batch: Callable[..., Batch], samples: int) -> None:
        rank, ranks = data.place
        super().__init__(self._load, -(-samples // (data.loop.batch_size * ranks)), rank, ranks)
        self.data, self.make_batch = data, make_batch

    def _load(self, steps: Iterator[int]) -> DataLoader:
        loop = self.data.loop
        return self.data.loader(partial(self.make_batch, batch_size=loop.batch_size, seed=loop.seed), steps)

    def __iter__(self) -> Iterator[Batch]:
        return _checked(super().__iter__(), self.data.skips)


class CountedLoader:
    """Not a DataLoader itself, which Lightning would split among the ranks a second time."""

    def __init__(self, loader: DataLoader, skips: Skips) -> None:
        self.loader, self.skips = loader, skips

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return _checked(self.loader, self.skips)  # lazily: Lightning calls this once just to see that it can


def _checked(batches: Iterable[Batch], skips: Skips) -> Iterator[Batch]:
    """Raises a worker's error, and counts the images that it could not read."""
    for batch in batches:
        if "error" in batch:
            raise UserError(batch["error"])
        skips.add_all(batch.pop("problems"))
        yield batch
