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
from queuepretrain.models.hardware import is_out_of_memory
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
    """A step is recorded the second time that its shapes are met. The first time makes its kernels and its state.

    Graphs keep a step's memory to themselves. They are dropped before anything else runs, so that it is needed once.
    """

    def __init__(self, module: nn.Module, loss_of: LossOf, optimizer: TowerOptimizer, scaler: Any) -> None:
        self.loss_of, self.optimizer = loss_of, optimizer
        self.scaler = scaler or torch.amp.GradScaler(enabled=False)
        self.steps = 0  # that were replayed
        self._queues = [part for part in module.modules() if isinstance(part, FeatureQueue)]
        self._rates = torch.zeros(len(optimizer.param_groups), device=next(module.parameters()).device)
        self._met: set[Hashable] = set()
        self._recordings: dict[Hashable, Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()  # shared, since no graph leaves anything there for another
        self._served: list[int] = []
        self._has_given_up = False

    def step(self, batch: Batch) -> Figures | None:
        """Trains on `batch` and gives its figures. None if the step is left to the caller."""
        inputs = tensors_in(batch)
        recording = self._recording_for(batch, tuple(tensor.shape for tensor in inputs))
        if recording is None:
            self.make_room()
            return None
        for place, tensor in zip(recording.inputs, inputs, strict=True):
            place.copy_(tensor)
        self._rates.copy_(torch.tensor([group["lr"] for group in self.optimizer.param_groups]), non_blocking=True)
        recording.graph.replay()
        self.steps += 1
        *figures, self.optimizer.grad_norm, skipped = recording.outputs.clone()
        self.optimizer.skipped = skipped.bool()
        return dict(zip(recording.names, figures, strict=True))

    def make_room(self) -> None:
        """Gives back the graphs' memory. Each is recorded again when it is next needed."""
        if self._recordings:
            self._recordings.clear()
            self._pool = torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()

    def _recording_for(self, batch: Batch, shapes: Hashable) -> Recording | None:
        served = [queue.served for queue in self._queues]  # a queue that is filling has another shape in each step
        is_known = shapes in self._met and served == self._served
        self._met.add(shapes)
        self._served = served
        if not is_known or self._has_given_up or len(self._met) > MOST_GRAPHS:
            return None
        if shapes not in self._recordings:
            try:
                self._recordings[shapes] = self._record(batch)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._give_up()
                return None
            if not self.steps:
                log.info("steps are replayed as CUDA graphs")
        return self._recordings[shapes]

    def _give_up(self) -> None:
        """A recording cannot hand back cached memory as a plain step does, so it may fail where that one fits."""
        log.info("steps are too large for CUDA graphs")
        self._has_given_up = True
        self.optimizer.zero_grad()
        vars(self.optimizer).pop("grad_scale", None)  # GradScaler would multiply its next scale by this one

    def _record(self, batch: Batch) -> Recording:
        """Nothing is computed yet."""
        batch = apply_to_collection(batch, Tensor, torch.clone)
        graph, optimizer, device = torch.cuda.CUDAGraph(), self.optimizer, self._rates.device.type
        # The loader's thread pins memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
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
