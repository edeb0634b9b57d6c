"""One tower's features for a run's items, each computed once: the states under its trained blocks, and its output."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.pretraining import TrainConfig
from queuepretrain.data.pairs import taken
from queuepretrain.models.hardware import training_dtype
from queuepretrain.models.running import Inference
from queuepretrain.models.towers.tower import Tower
from queuepretrain.progress import counting
from queuepretrain.training.frozen.cache import FeatureFile
from queuepretrain.training.frozen.readers import Reader, frozen_dtype, pooled_batches, pooled_mark
from queuepretrain.training.frozen.states import States, items_a_batch

LARGEST_HALF = torch.finfo(torch.float16).max
ITEMS_MEASURED = 256


class TowerFeatures:
    """It works without either file, by running the tower."""

    def __init__(self, tower: Tower, reader: Reader, items: Sequence[Any], loop: TrainConfig) -> None:
        self.tower, self.reader, self.items = tower, reader, items
        self.dtype, self.upper_dtype = frozen_dtype(loop, tower), training_dtype(loop.precision, tower.device)
        trains = [any(weight.requires_grad for weight in layer) for layer in tower.layers()]
        self.frozen = [*trains, True].index(True) - 1  # blocks; -1 if the embeddings train too
        self.has_upper_blocks = tower.can_split and self.frozen > 0 and any(trains)
        self.keys = [reader.key(item) for item in items]
        self.readable = np.ones(len(items), bool)
        self.outputs: FeatureFile | None = None
        self.states: States | None = None

    def open_outputs(self, folder: Path) -> FeatureFile:
        """They are the starting model's, so this comes before any training."""
        mark = pooled_mark(self.tower, self.reader, self.dtype)
        self.outputs = FeatureFile(folder, mark, self.tower.width, np.float32)
        return self.outputs

    def open_states(self, folder: Path) -> FeatureFile:
        self.states = States.open(folder, self.tower, self.reader, self.dtype, self.frozen)
        return self.states.file

    @torch.no_grad()
    def mean_tokens(self) -> float:
        """Of an item's states."""
        lengths = []
        for batch in self.reader.batches(self.items[:: max(1, len(self.items) // ITEMS_MEASURED)]):
            if batch.lengths is None:  # images all have the same
                return self.tower.states_below(0, *self._on_device(batch.tensors)).shape[1]
            lengths += batch.lengths
        return float(np.mean(lengths or [0]))

    def fill_states(self) -> None:
        if self.states is None:
            return
        file, inference = self.states.file, Inference(self.tower.device, self.dtype)
        missing = np.flatnonzero(~file.has(self.keys))
        self.readable[missing] = False
        with counting(f"encoding {self.reader.name}", len(missing), len(self.items)) as advance:
            for batch in self.reader.batches(taken(self.items, missing)):
                with inference():
                    states = self.tower.states_below(self.frozen, *self._on_device(batch.tensors))
                arrays = states.clamp(-LARGEST_HALF, LARGEST_HALF).half().cpu().numpy()
                lengths = batch.lengths or [arrays.shape[1]] * len(arrays)
                places = missing[batch.places]
                file.put(taken(self.keys, places), (one[:n] for one, n in zip(arrays, lengths, strict=True)))
                self.readable[places] = True
                advance(len(places))

    def at_start(self, places: np.ndarray) -> Tensor:
        """The starting model's pooled features [places, width]; NaN for an image that cannot be read."""
        features = torch.full((len(places), self.tower.width), torch.nan)
        known = self.outputs.has(taken(self.keys, places)) if self.outputs else np.zeros(len(places), bool)
        if self.outputs and known.any():
            features[torch.from_numpy(known)] = torch.from_numpy(
                np.concatenate(self.outputs.get(taken(self.keys, places[known])))
            )
        missing = np.flatnonzero(~known)
        action = f"pooling {self.reader.name}" if self.states else f"encoding {self.reader.name}"
        with counting(action, len(missing), len(places)) as advance:
            for done, pooled in self._computed(places[missing]):
                features[missing[done]] = pooled
                if self.outputs:
                    self.outputs.put(taken(self.keys, places[missing[done]]), pooled.numpy())
                advance(len(done))
        self.readable[places] = features.isfinite().all(1).numpy()
        return features

    def now(self, places: np.ndarray) -> Tensor:
        """As `at_start`, with the present weights."""
        if self.tower.is_frozen:
            return self.at_start(places)
        features = torch.full((len(places), self.tower.width), torch.nan)
        for done, pooled in self._computed(places):
            features[done] = pooled
        return features

    def _computed(self, places: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Indices into `places`, and their pooled features on the CPU."""
        inference = Inference(self.tower.device, self.dtype if self.tower.is_frozen else self.upper_dtype)
        if self.states is None:
            for done, pooled in pooled_batches(self.tower, self.reader, taken(self.items, places), inference):
                yield np.array(done), pooled
            return
        wanted, count = np.flatnonzero(self.readable[places]), items_a_batch(self.tower.device)
        for start in range(0, len(wanted), count):
            with inference():
                pooled = self.pooled(self.tower, torch.from_numpy(places[wanted[start : start + count]]))
            yield wanted[start : start + count], pooled.float().cpu()

    def pooled(self, tower: Tower, ids: Tensor) -> Tensor:
        """From the states, with a gradient for the blocks above them."""
        assert self.states
        return self.states.pooled(tower, [self.keys[place] for place in ids.tolist()])

    def _on_device(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.tower.device) for tensor in tensors]
