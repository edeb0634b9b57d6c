"""Loader workers, forked as on Linux and spawned as on Windows and macOS."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType

import pytest
import pytorch_lightning as pl
import torch

import queuepretrain as qp
from queuepretrain.data.batching import workers
from queuepretrain.data.batching.loaders import WorkerLoader, batch_loader
from queuepretrain.errors import TrainingInterrupted


def saved_step(out):
    return torch.load(out / "checkpoints/last.ckpt", weights_only=True)["global_step"]


def signal_from_outside(pids, number):
    """As SLURM's comes. torch's workers take their parent's SIGTERM for an order to leave quietly."""
    subprocess.run([sys.executable, "-Sc", f"import os; [os.kill(pid, {number}) for pid in {pids}]"], check=True)


def own_workers(before):
    return sorted(worker.pid for worker in set(multiprocessing.active_children()) - before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_still_gives_a_checkpoint(small, tmp_path, number):
    before = set(multiprocessing.active_children())

    def signal_all(trainer, *_):
        if trainer.global_step == 3:
            pids = [*own_workers(before), os.getpid()]
            assert len(pids) == 4 + 1
            signal_from_outside(pids, number)

    settings = small | {"data.workers": 2, "train.validate_every": 2}  # a validation lies between it and the stop
    with pytest.raises(TrainingInterrupted, match=str(128 + number)):
        qp.pretrain(
            "micro", **settings, callbacks=pl.callbacks.LambdaCallback(on_train_batch_start=signal_all), out=tmp_path
        )
    assert (saved_step(tmp_path), own_workers(before)) == (4, [])


def test_one_set_of_workers_serves_every_validation_and_a_stop_in_the_last_is_no_success(small, tmp_path):
    before, seen = set(multiprocessing.active_children()), []

    def note(trainer, *_):
        seen.append(own_workers(before))
        if trainer.global_step == 5:
            signal.raise_signal(signal.SIGTERM)

    settings = small | {"data.workers": 1, "train.steps": 5, "train.validate_every": 2, "out": tmp_path}
    with pytest.raises(TrainingInterrupted, match="143"):
        qp.pretrain("micro", **settings, callbacks=pl.callbacks.LambdaCallback(on_validation_epoch_end=note))
    assert len(seen[0]) == 2 and seen == [seen[0]] * 3
    assert qp.pretrain("micro", **settings).history()[-1]["step"] == 5


def test_spawned_workers_need_no_guard_share_the_cache_and_outlast_a_signal_as_they_start(small, tmp_path, monkeypatch):
    before, cached, script = set(multiprocessing.active_children()), [], ModuleType("__main__")
    script.__file__ = str(tmp_path / "unguarded.py")
    Path(script.__file__).write_text("raise SystemExit('the script ran again')")
    monkeypatch.setitem(sys.modules, "__main__", script)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "spawn")
    start = WorkerLoader.__iter__

    def start_and_signal(loader):
        batches = start(loader)
        signal_from_outside(own_workers(before), signal.SIGTERM)
        return batches

    def note(trainer, _):
        cached.append(trainer.train_dataloader.data.train.pixels.filled[:-1].all())

    monkeypatch.setattr(WorkerLoader, "__iter__", start_and_signal)
    settings = small | {"data.workers": 1, "data.val": None, "data.holdout": 0, "train.steps": 13}
    qp.pretrain("micro", **settings, callbacks=pl.callbacks.LambdaCallback(on_train_end=note), out=tmp_path / "run")
    assert (cached, sys.modules["__main__"]) == ([True], script)


def test_a_process_exits_though_its_workers_are_left_running():
    """Python ends them with SIGTERM, which they ignore."""

    def leave_one_busy():
        global batches
        batches = iter(batch_loader(time.sleep, [60], 1, False))

    process = multiprocessing.get_context("fork").Process(target=leave_one_busy)
    process.start()
    process.join(10)
    assert process.exitcode == 0


def test_the_default_count_keeps_to_the_cores_allowed(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    assert (workers.default_workers(1), workers.default_workers(16)) == (5, 3)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "forkserver")  # Python's default
    assert (workers.start_method(), workers.default_workers(1)) == ("fork", 5)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "spawn")
    assert (workers.start_method(), workers.default_workers(1)) == ("spawn", 4)
