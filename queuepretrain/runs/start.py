"""How any run starts: in this process, in a process for each device, or not at all because it has finished."""

from collections.abc import Callable
from typing import Any

from queuepretrain.runs.claims import claim, locked, settle_ranks
from queuepretrain.training.run import Run


def start_run(
    verb: str, config: Any, data_digest: str, complete: Callable[[Run], Any], train: Callable[[Run, Any], None]
) -> Run:
    """`complete` gives `config` with its derived settings, which depend on the ranks and so wait for them."""
    run = Run(config.out)
    with locked(run):
        trains_here = settle_ranks(run, config.train)
        config = complete(run)
        if not claim(run, config, data_digest):
            return run
        if trains_here:
            train(run, config)
            return run
    from queuepretrain.training.ranks import launch_ranks

    launch_ranks(verb, run.path / "config.yaml", config.train)  # outside the lock, which the first rank takes
    return run
