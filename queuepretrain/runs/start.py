"""How any run starts: in this process, in a process for each device, or not at all because it has finished."""

from collections.abc import Callable
from typing import Any

from queuepretrain.config.data import DataConfig, PairDataConfig, is_in_memory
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


def _has_data_in_memory(data: DataConfig) -> bool:
    further = [source.path for source in data.sources.values()] if isinstance(data, PairDataConfig) else []
    return any(map(is_in_memory, [data.train, data.val, *further]))
