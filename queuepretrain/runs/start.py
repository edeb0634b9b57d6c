"""How any run starts: in this process, in a process for each device, or not at all because it has finished."""

import sys
from collections.abc import Callable
from typing import Any

from queuepretrain.config.data import DataConfig, PairDataConfig, is_in_memory
from queuepretrain.config.launch import current_launch
from queuepretrain.config.schema import LoopConfig
from queuepretrain.errors import UserError
from queuepretrain.runs.claims import claim, locked, settle_ranks
from queuepretrain.training.run import Run


def start_run(
    verb: str, config: Any, data_digest: str, complete: Callable[[Run], Any], train: Callable[[Run, Any], None]
) -> Run:
    """`complete` gives `config` with its derived settings, which depend on the ranks and so wait for them."""
    run = Run(config.out)
    with locked(run):
        trains_here = settle_ranks(run, config.train)
        if config.train.ranks > 1:
            _suit_several_ranks(config.train, trains_here)
        if not trains_here and _has_data_in_memory(config.data):
            raise UserError("other processes cannot read data in memory: save it as Parquet, or launch with torchrun")
        config = complete(run)
        if not claim(run, config, data_digest):
            return run
        if trains_here:
            train(run, config)
            return run
    from queuepretrain.training.ranks import launch_ranks

    launch_ranks(verb, run.path / "config.yaml", config.train)  # outside the lock, which the first rank takes
    return run


def _suit_several_ranks(loop: LoopConfig, are_launched: bool) -> None:
    if (launch := current_launch()) and not launch.is_even:
        raise UserError("every node needs the same number of ranks: give srun --ntasks-per-node")
    if sys.platform == "win32" and not are_launched:
        raise UserError("Windows trains on one device: leave out train.devices, or use WSL")
    if loop.accelerator == "mps":
        raise UserError("Apple's GPU is one device: leave out train.devices")
    if sys.platform == "darwin" and loop.accelerator == "auto":
        loop.accelerator = "cpu"


def _has_data_in_memory(data: DataConfig) -> bool:
    further = [source.path for source in data.sources.values()] if isinstance(data, PairDataConfig) else []
    return any(map(is_in_memory, [data.train, data.val, *further]))
