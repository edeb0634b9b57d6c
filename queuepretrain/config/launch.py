"""This process's place in a job that `torchrun` or SLURM started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    devices: int
    nodes: int


def current_launch() -> Launch | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        rank, ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
        nodes = ranks // int(env["LOCAL_WORLD_SIZE"])
    elif "SLURM_STEP_NUM_TASKS" in env:  # set by srun, and not in the batch script around it
        rank, ranks, nodes = (int(env[f"SLURM_{key}"]) for key in ("PROCID", "STEP_NUM_TASKS", "STEP_NUM_NODES"))
    else:
        return None
    return Launch(rank, ranks // nodes, nodes) if ranks > 1 else None


def is_first_rank() -> bool:
    """The one that writes the run folder."""
    launch = current_launch()
    return launch is None or launch.rank == 0
