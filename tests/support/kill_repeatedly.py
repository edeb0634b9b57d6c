"""Trains the first config under 20 SIGKILLs, and the second in one go. Prints the step saved before each kill.

Each attempt is a fork of this process, so that torch is imported only once.
"""

import json
import multiprocessing
import random
import sys
import time

import torch

import queuepretrain as qp
from queuepretrain.runs import pretraining  # noqa: F401

if __name__ == "__main__":
    torch.set_num_threads(1)
    killed, unbroken = sys.argv[1:]
    run, chance, steps = qp.Run(qp.pretrain_config(killed).out), random.Random(0), []

    def saved_at():
        return max((path.stat().st_mtime_ns for path in [run.checkpoints] if path.exists()), default=0)

    for _ in range(20):
        attempt, before = multiprocessing.get_context("fork").Process(target=qp.pretrain, args=[killed]), saved_at()
        attempt.start()
        while saved_at() == before and attempt.is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.08))
        attempt.kill()
        attempt.join()
        assert attempt.exitcode == -9
        saved = [torch.load(path, weights_only=True)["global_step"] for path in run.checkpoints.glob("*.ckpt")]
        steps.append(max(saved, default=0))
    for config in (killed, unbroken):
        qp.pretrain(config)
    print(json.dumps(steps))
