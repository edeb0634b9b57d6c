"""Several devices and nodes: Lightning's DDP under torchrun or SLURM, and what the ranks exchange."""

import atexit
import logging
import os
import signal
import sys
import tempfile
import threading
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import LayerSync, environments
from pytorch_lightning.strategies import DDPStrategy
from timm.layers import convert_sync_batchnorm
from torch import Tensor, distributed, nn

# Imported after the group is made, its default arguments would keep the group for good.
from torch.distributed.nn.functional import all_gather

from queuepretrain.config.schema import LoopConfig
from queuepretrain.errors import TrainingDivergedError, TrainingInterrupted, UserError
from queuepretrain.models.hardware import choose_device

SILENT_RANK_LIMIT = timedelta(minutes=10)


class SlurmStep(environments.SLURMEnvironment):
    """The tasks of one `srun`, however it was given their number. Lightning's own insists on --ntasks-per-node."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """They were read from the step, which may be smaller than the job that Lightning would compare them with."""

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    @property
    def main_address(self) -> str:
        if nodes := os.environ.get("SLURM_STEP_NODELIST"):
            os.environ.setdefault("MASTER_ADDR", self.resolve_root_node_address(nodes))
        return super().main_address


class SharedBatchNorm(LayerSync):
    """Many of timm's norm layers hold their activation, which torch's converter and Lightning's way back both drop."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        """In eval mode the layers are plain batch norms already, with the same weights."""
        return model


def trainer_options(loop: LoopConfig, device: torch.device) -> dict[str, Any]:
    if loop.ranks == 1:
        return {"devices": 1, "plugins": [environments.LightningEnvironment()]}
    _check_gpus(loop)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // loop.devices))
    elastic = environments.TorchElasticEnvironment
    cluster = elastic() if elastic.detect() else SlurmStep(auto_requeue=False)
    # Every rank pushes the same gathered features, so the queues need no copying from rank 0.
    strategy = DDPStrategy(timeout=SILENT_RANK_LIMIT, broadcast_buffers=False, find_unused_parameters=True)
    plugins = [cluster, SharedBatchNorm()] if device.type == "cuda" else [cluster]
    return {"devices": loop.devices, "num_nodes": loop.nodes, "strategy": strategy, "plugins": plugins}


def skip_lightnings_vote(trainer: pl.Trainer) -> None:
    """Before each step it asks rank 0 about SIGTERM, and waits for the GPU's answer. `Checkpoints` asks instead."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def _check_gpus(loop: LoopConfig) -> None:
    if choose_device(loop.accelerator).type == "cuda" and loop.devices > torch.cuda.device_count():
        advice = ". Give srun --gpus-per-node, not --gpus-per-task" if "SLURM_GPUS_PER_TASK" in os.environ else ""
        raise UserError(f"train.devices={loop.devices}, but torch sees {torch.cuda.device_count()} GPUs{advice}")


def launch_ranks(verb: str, settings: Path, loop: LoopConfig) -> None:
    """Run the verb on this machine's devices, as `torchrun --standalone` would, and wait for it."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, Std
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    _check_gpus(loop)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    handlers = {stop: signal.getsignal(stop) for stop in stops if threading.current_thread() is threading.main_thread()}
    with tempfile.TemporaryDirectory() as logs:
        config = LaunchConfig(
            min_nodes=1, max_nodes=1, nproc_per_node=loop.devices, max_restarts=0, run_id=Path(logs).name,
            rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1",
            logs_specs=DefaultLogsSpecs(logs, redirects=Std.OUT),
        )  # fmt: skip
        try:
            elastic_launch(config, sys.executable)("-m", "queuepretrain", verb, str(settings))
        except SignalException as stop:
            raise TrainingInterrupted(128 + stop.sigval) from None
        except ChildFailedError as error:
            codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
            kind = TrainingDivergedError if TrainingDivergedError.exit_code in codes.values() else UserError
            rank = min(codes, key=lambda rank: (abs(codes[rank]) in (15, 143), codes[rank]))  # not one that was told to
            raise kind(f"rank {rank} stopped with exit code {codes[rank]}; the same command resumes") from None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def close_group_at_exit() -> None:
    """A gloo thread that outlives Python can abort the process. Not after a failure, when closing might hang."""
    if rank_count() > 1:
        atexit.register(_close_group)


def _close_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def is_lost_rank(error: RuntimeError) -> bool:
    return isinstance(error, distributed.DistError) or "gloo" in str(error).lower()


def rank_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def from_all_ranks[Item](item: Item) -> list[Item]:
    items = [item] * rank_count()
    if len(items) > 1:
        distributed.all_gather_object(items, item)
    return items


def rows_of_all_ranks(ids: Tensor, *features: Tensor) -> tuple[Tensor, ...]:
    """Every rank's rows. The gather sums the ranks' equal gradients, and DDP then averages them."""
    if rank_count() == 1:
        return ids, *features
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its successor is still private
        stacked = torch.cat(all_gather(torch.stack(features, 1)))
        return torch.cat(all_gather(ids)), *stacked.unbind(1)


@torch.no_grad()
def copy_from_first_rank(module: torch.nn.Module) -> None:
    """Unlike machines round differently, and DDP keeps weights equal only if they start equal."""
    if rank_count() > 1:
        for tensor in module.state_dict().values():
            distributed.broadcast(tensor, 0)


def ranks_mean(value: Tensor) -> Tensor:
    if rank_count() > 1:
        distributed.all_reduce(value := value.detach().float().clone())
        return value / rank_count()
    return value
