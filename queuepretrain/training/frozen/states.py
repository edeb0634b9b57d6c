"""The states under a tower's upper blocks. Adapting stores them, and a teacher that was adapted goes on from them."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from queuepretrain.models.towers.tower import Tower
from queuepretrain.training.frozen.cache import SUFFIX, FeatureFile, network_mark
from queuepretrain.training.frozen.readers import Reader, tokens_a_batch

USUAL_TOKENS = 64


class States(NamedTuple):
    file: FeatureFile  # fp16 [tokens, hidden width] for each item
    blocks: int  # that they have been through

    @classmethod
    def open(cls, folder: Path, tower: Tower, reader: Reader, dtype: torch.dtype, blocks: int) -> "States":
        return cls(FeatureFile(folder, _mark(tower, reader, dtype, blocks), reader.hidden_width, np.float16), blocks)

    @classmethod
    def highest_stored(cls, folder: Path, tower: Tower, reader: Reader, dtype: torch.dtype) -> "States | None":
        for blocks in range(len(tower.layers()) - 2, 0, -1) if tower.can_split else ():
            if (folder / f"{_mark(tower, reader, dtype, blocks)}{SUFFIX}").exists():
                return cls.open(folder, tower, reader, dtype, blocks)
        return None

    def pooled(self, tower: Tower, keys: Sequence[bytes]) -> Tensor:
        """With a gradient for the blocks above them."""
        each = [torch.tensor(array) for array in self.file.get(keys)]
        states, lengths = pad_sequence(each, batch_first=True), torch.tensor([len(one) for one in each])
        mask = torch.arange(states.shape[1]) < lengths[:, None]
        return tower.pooled_from(self.blocks, states.to(tower.device), mask.to(tower.device))


def items_a_batch(device: torch.device) -> int:
    return tokens_a_batch(device) // USUAL_TOKENS


def _mark(tower: Tower, reader: Reader, dtype: torch.dtype, blocks: int) -> str:
    return network_mark(itertools.chain(*tower.layers()[: 1 + blocks]), reader.facts, dtype, blocks)
