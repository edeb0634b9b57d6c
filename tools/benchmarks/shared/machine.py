"""Where both toolkits run. A process of its own finds out, so that the caller stays small and leaves the GPU alone."""

import json
import subprocess
import sys
from functools import cache
from typing import NamedTuple


class Machine(NamedTuple):
    device: str
    precision: str  # what our `auto` takes, in open_clip's words
    workers: int  # our default

    @property
    def log_every(self) -> int:
        """A CPU's runs are a few steps long. On a GPU, each line waits for it."""
        return 5 if self.device == "cpu" else 20


@cache
def this_machine() -> Machine:
    return Machine(*json.loads(subprocess.check_output([sys.executable, "-m", __name__])))


def _found() -> Machine:
    import torch

    from queuepretrain.data.batching.workers import default_workers
    from queuepretrain.models.hardware import best_device, choose_dtype

    device = best_device()[0]
    precision = {torch.float32: "fp32", torch.bfloat16: "amp_bf16", torch.float16: "amp"}[choose_dtype("auto", device)]
    return Machine(device.type, precision, 0 if device.type == "cpu" else default_workers(1))


if __name__ == "__main__":
    print(json.dumps(_found()))
