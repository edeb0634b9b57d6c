"""The largest batch that trains within a GPU memory budget."""

import gc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.splits import Splits
from queuepretrain.errors import UserError
from queuepretrain.models.hardware import autocast, choose_device, is_out_of_memory, training_dtype
from queuepretrain.objectives.queue import FeatureQueue
from queuepretrain.training.pairs.data import VALIDATION_BATCH, PairDataModule, with_uncaptioned
from queuepretrain.training.pairs.encoders import starting_encoder
from queuepretrain.training.pairs.encoding import fit_memory
from queuepretrain.training.pairs.module import PretrainModule
from queuepretrain.training.teacher.stand_in import RandomLessons

BATCH_MULTIPLE = 8
MAX_BATCH = 4096
HEADROOM = 0.9  # for the CUDA context and fragmentation
STEP_BACK = 0.85


def largest_fitting(fits: Callable[[int], bool], limit: int) -> int:
    """The largest multiple of 8 up to `limit` that fits; 0 if none does. Doubles, then bisects."""
    low, high = 0, max(1, limit // BATCH_MULTIPLE) + 1
    while high - low > 1:
        trial = min(max(1, 2 * low), (low + high) // 2)
        low, high = (trial, high) if fits(trial * BATCH_MULTIPLE) else (low, trial)
    return low * BATCH_MULTIPLE


def first_fitting(fits: Callable[[int], bool], size: int) -> int:
    """From `size` down in long strides, for when each trial costs a compilation."""
    while size and not fits(size):
        size = int(size * STEP_BACK) // BATCH_MULTIPLE * BATCH_MULTIPLE
    return size


class Trial:
    """Training steps on throwaway towers and the longest captions, beside all that a long run keeps on the device."""

    def __init__(self, config: PretrainConfig, splits: Splits, device: torch.device) -> None:
        encoder, pairs = starting_encoder(config, splits), splits.train
        self.data, self.device = PairDataModule(config, encoder, splits), device
        self.module = PretrainModule(self.data.config, encoder)
        if self.module.teacher:
            self.module.teacher.learn_from(RandomLessons.like(config, len(pairs) > 0), encoder, self.data)
        self.optimizer = self.module.to(device).configure_optimizers()
        self.longest = np.argsort([-len(pairs.texts[text]) for text in pairs.rows[:, 1]]).tolist()
        self.cached_features = torch.empty(self._cached_numbers(), device=device)
        for queue in self.module.modules():
            if isinstance(queue, FeatureQueue):
                queue.push(functional.normalize(torch.randn_like(queue.features)))

    def _cached_numbers(self) -> int:
        """At most what `IndexedSample.encode_frozen` will keep."""
        module, pairs = self.module, self.data.splits.train
        counts = {"image": len(pairs.images), "text": len(pairs.texts)}
        sides = [(counts[side], module.encoder.tower(side)) for side in module.constant_sides]
        budget = module.config.data.cache_mb
        return sum(
            count * tower.width for count, tower in sides if tower.is_frozen and fit_memory(count, tower, budget)
        )

    def batch(self, size: int) -> Batch:
        data, loop = self.data, self.module.config.train

        def pairs(step: int, count: int, seed: int) -> Batch:
            return data.train.of_rows(np.resize(self.longest, count).tolist(), loop.chunk_size, loop.compile)

        if data.uncaptioned:
            batch = with_uncaptioned(pairs, data.uncaptioned, data.splits.batch_shares(size), 0, size, loop.seed)
        else:
            batch = pairs(0, size, loop.seed) if self.longest else {}
        if data.links:
            batch |= data.links.of_step(0, size // 2 if self.longest else size, loop.seed)
        return data.transfer_batch_to_device(batch, self.device, 0)

    def eager(self, size: int, steps: int = 2) -> None:
        """The second step has the optimiser's state in memory too."""
        batch, dtype = self.batch(size), training_dtype(self.module.config.train.precision, self.device)
        self.module.train()
        for _ in range(steps):
            self.optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            with autocast(self.device, dtype):
                loss = self.module.training_step(batch, 0)
            loss.backward()
            self.optimizer.step()
        self.optimizer.zero_grad()
        tower = self.module.encoder.image
        with torch.no_grad(), autocast(self.device, dtype):  # as validation does
            shape = (VALIDATION_BATCH, 3 * tower.frames, *tower.size)
            tower.eval()(torch.zeros(shape, dtype=torch.uint8, device=self.device))

    def compiled(self, size: int) -> None:
        """CUDA graphs keep a pool that nothing else may use. They are recorded in the second step."""
        self.module.compile_towers()
        try:
            self.eager(size, 3)
        finally:
            torch.compiler.reset()


def memory_budget(gigabytes: float) -> float:
    return HEADROOM * min(gigabytes * 2**30, torch.cuda.mem_get_info()[0])


def fits_within(budget: float, train: Callable[[int], None], size: int) -> bool:
    _forget_gpu_memory()
    try:
        train(size)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    return torch.cuda.max_memory_reserved() <= budget


def _forget_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def largest_batch(config: PretrainConfig, splits: Splits) -> int:
    device = choose_device(config.train.accelerator)
    if device.type != "cuda":
        raise UserError(f"train.memory_gb is a budget of CUDA memory; on {device.type}, set train.batch_size")
    budget, trial = memory_budget(config.train.memory_gb or 0), Trial(config, splits, device)
    found = largest_fitting(partial(fits_within, budget, trial.eager), min(MAX_BATCH, splits.samples))
    if config.train.compile:
        found = first_fitting(partial(fits_within, budget, trial.compiled), found)
    del trial
    _forget_gpu_memory()  # or the run would report the peak of a trial that did not fit
    if not found:
        raise UserError(f"a batch of 8 does not fit {config.train.memory_gb} GB: set train.checkpoint_activations=true")
    return found
