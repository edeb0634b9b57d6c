"""What every data module here shares: loaders that suit the device and the ranks, and the count of lost images."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from queuepretrain.config.schema import LoopConfig
from queuepretrain.data.batching.loaders import StepLoader, batch_loader
from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError


class CountingDataModule(pl.LightningDataModule):
    def __init__(self, skips: Skips, workers: int | None, loop: LoopConfig) -> None:
        super().__init__()
        self.skips, self.workers, self.loop = skips, workers, loop

    @property
    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def loader(self, make_batch: Callable[[Any], Any], arguments: Any) -> DataLoader:
        """On a CPU, workers would take cores from the model."""
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        default = min(8, max(1, (os.cpu_count() or 2) // self.loop.devices - 1)) if on_gpu else 0
        return batch_loader(make_batch, arguments, default if self.workers is None else self.workers, on_gpu)

    def step_loader(self, make_batch: Callable[..., Any], samples: int) -> StepLoader:
        rank, ranks = self._place
        make_batch = partial(make_batch, batch_size=self.loop.batch_size, seed=self.loop.seed)
        return StepLoader(partial(self.loader, make_batch), -(-samples // (self.loop.batch_size * ranks)), rank, ranks)

    def shared_loader(self, make_batch: Callable[[Any], Any], plan: Sequence[Any], nothing: Any) -> Any:
        """This rank's turns of `plan`, padded with the argument for an empty batch so that no rank waits."""
        rank, ranks = self._place
        return _AlreadyShared(self.loader(make_batch, [*plan, *[nothing] * (-len(plan) % ranks)][rank::ranks]))

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if "error" in batch:
            raise UserError(batch["error"])
        self.skips.add_all(batch.pop("problems"))
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"lost": self.skips.lost}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skips.lost |= state_dict["lost"]


class _AlreadyShared:
    """Lightning would split a DataLoader among the ranks a second time."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)
