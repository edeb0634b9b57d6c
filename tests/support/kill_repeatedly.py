"""Trains the second config in one go, and the first under 20 SIGKILLs. Prints the step saved before each kill.

Each attempt is a fork of this process, so that the libraries are imported only once.
"""

import json
import multiprocessing
import random
import sys
import time
from contextlib import suppress

import torch

import queuepretrain as qp


def changed_at(path):
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns


def wait_for_a_change(path, attempt):
    before = changed_at(path)
    while changed_at(path) in (before, None) and attempt.is_alive():
        time.sleep(0.001)


if __name__ == "__main__":
    torch.set_num_threads(1)
    killed, unbroken = sys.argv[1:]
    qp.pretrain(unbroken)
    run, chance, steps = qp.Run(qp.pretrain_config(killed).out), random.Random(0), []

    for number in range(20):
        attempt = multiprocessing.get_context("fork").Process(target=qp.pretrain, args=[killed])
        attempt.start()
        if number % 5 < 3:  # these get further, however slow the machine is
            wait_for_a_change(run.checkpoints / "last.ckpt", attempt)
        wait_for_a_change(run.checkpoints, attempt)  # a checkpoint is being written
        time.sleep(chance.uniform(0, 0.08))
        attempt.kill()
        attempt.join()
        assert attempt.exitcode == -9
        saved = [torch.load(path, weights_only=True)["global_step"] for path in run.checkpoints.glob("*.ckpt")]
        steps.append(max(saved, default=0))
    qp.pretrain(killed, **{"train.checkpoint_every": None})
    print(json.dumps(steps))
