"""The largest batch that trains within a GPU memory budget."""

import gc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.splits import Splits
from queuepretrain.errors import UserError
from queuepretrain.models.hardware import autocast, choose_device, choose_dtype
from queuepretrain.training.pairs.data import PairDataModule
from queuepretrain.training.pairs.encoders import starting_encoder
from queuepretrain.training.pairs.module import PretrainModule

BATCH_MULTIPLE = 8
MAX_BATCH = 4096
HEADROOM = 0.9  # for the CUDA context and fragmentation


def largest_fitting(fits: Callable[[int], bool], limit: int) -> int:
    """The largest multiple of 8 up to `limit` that fits; 0 if none does. Doubles, then bisects."""
    low, high = 0, max(1, limit // BATCH_MULTIPLE) + 1
    while high - low > 1:
        trial = min(max(1, 2 * low), (low + high) // 2)
        low, high = (trial, high) if fits(trial * BATCH_MULTIPLE) else (low, trial)
    return low * BATCH_MULTIPLE


def trial_steps(config: PretrainConfig, splits: Splits, device: torch.device) -> Callable[[int], None]:
    """A function that takes two training steps at a batch size, on throwaway towers and the longest captions."""
    encoder = starting_encoder(config, splits)
    data = PairDataModule(config, encoder, splits)
    module = PretrainModule(data.config, encoder).to(device)
    optimizer, pairs = module.configure_optimizers(), splits.train
    longest = np.argsort([-len(pairs.texts[text]) for text in pairs.rows[:, 1]]).tolist()

    def train(size: int) -> None:
        batch = data.train.of_rows(longest[:size], config.train.chunk_size, config.train.compile) if longest else {}
        if data.links:
            batch |= data.links.of_step(0, size // 2 if longest else size, config.train.seed)
        for _ in range(2):  # the second has the optimiser's state in memory too
            with autocast(device, choose_dtype(config.train.precision, device)):
                loss = module.training_step(data.transfer_batch_to_device(batch, device, 0), 0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train


def largest_batch(config: PretrainConfig, splits: Splits) -> int:
    device = choose_device(config.train.accelerator)
    if device.type != "cuda":
        raise UserError("train.memory_gb is a budget of GPU memory; on a CPU, set train.batch_size")
    budget = HEADROOM * min((config.train.memory_gb or 0) * 2**30, torch.cuda.mem_get_info()[0])

    def fits(train: Callable[[int], None], size: int) -> bool:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            train(size)
        except torch.OutOfMemoryError:
            return False
        return torch.cuda.max_memory_reserved() <= budget

    found = largest_fitting(
        partial(fits, trial_steps(config, splits, device)), min(MAX_BATCH, len(splits.train) or splits.samples)
    )
    gc.collect()
    torch.cuda.empty_cache()
    if not found:
        raise UserError(f"a batch of 8 does not fit {config.train.memory_gb} GB: set train.checkpoint_activations=true")
    return found
