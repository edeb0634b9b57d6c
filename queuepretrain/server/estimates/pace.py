"""How fast this machine trains, from a second of one transformer block. It runs in a worker process."""

import time

import torch

from queuepretrain.models.hardware import autocast, choose_device, choose_dtype
from queuepretrain.server.estimates.work import block_operations

WIDTH, TOKENS, SECONDS = 384, 100, 0.5


def operations_a_second(accelerator: str) -> float:
    device = choose_device(accelerator)
    batch = 8 if device.type == "cpu" else 64
    block = torch.nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, 0.0, "gelu", batch_first=True).to(device)
    tokens = torch.randn(batch, TOKENS, WIDTH, device=device, requires_grad=True)

    def seconds_a_step() -> float:
        started = time.perf_counter()
        with autocast(device, choose_dtype("auto", device)):
            loss = block(tokens).float().mean()
        loss.backward()
        loss.item()  # waits for a GPU
        return time.perf_counter() - started

    seconds_a_step()
    times = [seconds_a_step()]
    while sum(times) < SECONDS:
        times.append(seconds_a_step())
    return 3 * batch * block_operations(WIDTH, TOKENS) * len(times) / sum(times)
