"""Where a training step's time goes on this CPU, its share of the matmul rate, and what a full queue costs.

python -m tools.benchmarks step tiny data.train=data/flickr8k/train.csv
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import queuepretrain as qp
from queuepretrain.config.loader import parse_overrides
from queuepretrain.models.hardware import autocast, training_dtype
from queuepretrain.process import tune_process
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import print_table

LARGE_QUEUE = 65_536
CPU = torch.device("cpu")
ONEDNN_FLOPS = {torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * math.prod(x) * weight[0]}


def seconds(function: Callable[[], object], budget: float = 3.0) -> float:
    times: list[float] = []
    while sum(times) < budget or len(times) < 6:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.fmean(times[len(times) // 3 :])


def loss_seconds(batch: int, dim: int, queue_size: int) -> float:
    loss, ids = qp.QueueInfoNCE(dim, queue_size), torch.arange(batch)[:, None].expand(-1, 2)
    for queue in (loss.image_queue, loss.text_queue):
        queue.push(functional.normalize(torch.randn(queue_size, dim)))
    image, text = (functional.normalize(torch.randn(batch, dim)).requires_grad_() for _ in range(2))
    return seconds(lambda: loss(image, text, ids).backward(), 0.5)


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("preset")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args()
    tune_process()
    config = qp.pretrain_config(options.preset, **parse_overrides(options.settings))
    encoder = qp.DualEncoder.from_config(config)
    data = qp.PairDataModule(config, encoder)
    module, dtype = qp.PretrainModule(data.config, encoder), training_dtype(config.train.precision, CPU)
    optimizer, loader = module.configure_optimizers(), data.train_dataloader()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # a small set has few steps in an epoch

    def step() -> None:
        with autocast(CPU, dtype):
            loss = module.training_step(next(batches), 0)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    step_time, square = seconds(step), torch.randn(2048, 2048).to(dtype)
    peak = 2 * 2048**3 / seconds(lambda: square @ square, 0.5)
    with FlopCounterMode(display=False, custom_mapping=ONEDNN_FLOPS) as counter:
        step()
    rate = counter.get_total_flops() / step_time
    print(f"step {1000 * step_time:.0f} ms: {rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s in {dtype}, {rate / peak:.0%}")
    batch, dim = config.train.batch_size, config.embed_dim
    extra = loss_seconds(batch, dim, LARGE_QUEUE) - loss_seconds(batch, dim, 0)
    print(f"a full queue of {LARGE_QUEUE} adds {1000 * extra:.0f} ms, {extra / step_time:.1%} of that step")

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seconds(step, 1.0)
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    print_table(["operation", "share"], ([e.key[:48], f"{e.self_cpu_time_total / total:.1%}"] for e in events[:14]))
