"""How any run starts: in this process, in a process for each device, or not at all because it has finished."""

from collections.abc import Callable
from typing import Any

from queuepretrain.training.run_folder import Run


def start_run(
    verb: str, config: Any, data_digest: str, complete: Callable[[Run], Any], train: Callable[[Run, Any], None]
) -> Run:
    """`complete` gives `config` with its derived settings, which depend on the ranks and so wait for them."""
    run = Run(config.out)
    with run.locked():
        trains_here = run.settle_ranks(config.train)
        config = complete(run)
        if not run.claim(config, data_digest):
            return run
        if trains_here:
            train(run, config)
            return run
    from queuepretrain.training.ranks import launch_ranks

    launch_ranks(verb, run.path / "config.yaml", config.train)  # outside the lock, which the first rank takes
    return run
