"""Whole training steps as CUDA graphs.

A small batch keeps a GPU waiting while Python launches a thousand short kernels. A graph launches them in one call.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from queuepretrain.data.batching.pairs import Batch
from queuepretrain.objectives.pair_loss import Figures
from queuepretrain.objectives.queue import FeatureQueue
from queuepretrain.training.optim.optimizer import TowerOptimizer

log = logging.getLogger(__name__)

MOST_GRAPHS = 64

LossOf = Callable[[Batch], Figures]  # `loss` carries the gradient


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # where the graph reads a batch
    names: list[str]
    outputs: Tensor  # a figure for each name, then the gradient's norm and whether the step was refused


class Replay:
    """A step is recorded the second time that its shapes are met. The first time makes its kernels and its state."""

    def __init__(self, module: nn.Module, loss_of: LossOf, optimizer: TowerOptimizer, scaler: Any) -> None:
        self.loss_of, self.optimizer = loss_of, optimizer
        self.scaler = scaler or torch.amp.GradScaler(enabled=False)
        self.steps = 0  # that were replayed
        self._queues = [part for part in module.modules() if isinstance(part, FeatureQueue)]
        self._rates = torch.zeros(len(optimizer.param_groups), device=next(module.parameters()).device)
        self._met: set[Hashable] = set()
        self._recordings: dict[Hashable, Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()  # shared, since no graph leaves anything there for another
        self._step_bytes = 0
        self._has_room = True

    def step(self, batch: Batch) -> Figures | None:
        """Trains on `batch` and gives its figures. None if the step is left to the caller."""
        inputs = tensors_in(batch)
        # A queue that is still filling has another shape in each step.
        shapes = *(tensor.shape for tensor in inputs), *(queue.served for queue in self._queues)
        if shapes not in self._recordings:
            if shapes not in self._met or not self._may_record():
                self._met.add(shapes)
                return None
            self._recordings[shapes] = self._record(batch)
        recording = self._recordings[shapes]
        for place, tensor in zip(recording.inputs, inputs, strict=True):
            place.copy_(tensor)
        self._rates.copy_(torch.tensor([group["lr"] for group in self.optimizer.param_groups]), non_blocking=True)
        recording.graph.replay()
        self.steps += 1
        *figures, self.optimizer.grad_norm, skipped = recording.outputs.clone()
        self.optimizer.skipped = skipped.bool()
        return dict(zip(recording.names, figures, strict=True))

    def _may_record(self) -> bool:
        """Graphs keep their memory to themselves, and plain steps and validation need as much beside it."""
        if not self._has_room:
            return False
        (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        allowed = min(free + reserved, total * torch.cuda.get_per_process_memory_fraction())
        self._step_bytes = self._step_bytes or reserved
        self._has_room = reserved + 2 * self._step_bytes < allowed and len(self._recordings) < MOST_GRAPHS
        if not self._recordings:
            log.info("steps %s", "are replayed as CUDA graphs" if self._has_room else "are too large for CUDA graphs")
        return self._has_room

    def _record(self, batch: Batch) -> Recording:
        """Nothing is computed yet."""
        batch, graph, optimizer = (
            apply_to_collection(batch, Tensor, torch.clone),
            torch.cuda.CUDAGraph(),
            self.optimizer,
        )
        device = self._rates.device.type
        # The loader's thread pins memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            # A cached half-precision weight would outlive the recording.
            with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
                figures = self.loss_of(batch)
            with torch.autocast(device, enabled=False), optimizer.at_rates(self._rates):
                self.scaler.scale(figures["loss"]).backward()
                self.scaler.step(optimizer)
                self.scaler.update()
            values = *figures.values(), optimizer.grad_norm, optimizer.skipped
            outputs = torch.stack([value.detach().float() for value in values])
        optimizer.zero_grad()
        return Recording(graph, tensors_in(batch), list(figures), outputs)


def tensors_in(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(batch, Tensor, found.append)
    return found
