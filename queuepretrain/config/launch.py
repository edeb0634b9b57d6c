"""This process's place in a job that `torchrun` or SLURM started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    devices: int
    nodes: int
    is_even: bool  # whether every node has as many ranks


def current_launch() -> Launch | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        rank, ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
        nodes, is_even = ranks // int(env["LOCAL_WORLD_SIZE"]), ranks % int(env["LOCAL_WORLD_SIZE"]) == 0
    elif "SLURM_STEP_NUM_TASKS" in env:  # set by srun, and not in the batch script around it
        rank, ranks, nodes = (int(env[f"SLURM_{key}"]) for key in ("PROCID", "STEP_NUM_TASKS", "STEP_NUM_NODES"))
        is_even = ranks % nodes == 0 and "," not in env.get("SLURM_STEP_TASKS_PER_NODE", "")  # "2(x3)", or "3,1"
    else:
        return None
    return Launch(rank, ranks // nodes, nodes, is_even) if ranks > 1 else None


def is_first_rank() -> bool:
    """The one that writes the run folder."""
    launch = current_launch()
    return launch is None or launch.rank == 0
