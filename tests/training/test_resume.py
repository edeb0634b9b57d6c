import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import queuepretrain as qp
from queuepretrain.config.loader import to_yaml
from queuepretrain.errors import TrainingInterrupted
from queuepretrain.runs.claims import locked

RANDOM = {"text.dropout": 0.1, "image.min_crop": 0.7, "train.validate_every": 10, "train.log_every": 5}


@pytest.fixture(scope="module")
def settings(small):
    return small | RANDOM | {"train.steps": 30, "train.checkpoint_every": 4}  # an epoch is 13 steps


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return qp.pretrain("micro", **settings, out=tmp_path_factory.mktemp("unbroken"))


def assert_same_run(run, unbroken):
    for model in ("model", "checkpoints/best"):
        assert len({(r.path / model / "model.safetensors").read_bytes() for r in (run, unbroken)}) == 1
    assert [line["step"] for line in run.history()] == [line["step"] for line in unbroken.history()]
    assert run.metrics == unbroken.metrics


def interrupt(settings, out, at, number=signal.SIGTERM):
    step = qp.PretrainModule.training_step

    def signalling(self, *batch):
        if self.global_step + 1 == at:
            os.kill(os.getpid(), number)
        return step(self, *batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrainingInterrupted) as stop:
        patch.setattr(qp.PretrainModule, "training_step", signalling)
        qp.pretrain("micro", **settings, out=out)
    assert stop.value.code == 128 + number


@pytest.mark.parametrize("stops", [[1], [7, 8], [10], [10, 11], [13], [14, 26], [29], [30]], ids=str)
def test_a_signal_at_any_step_loses_nothing(settings, unbroken, tmp_path, stops):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    for at in stops:
        interrupt(settings, tmp_path, at, signal.SIGINT if at % 2 else signal.SIGTERM)
        assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] == at
    assert_same_run(qp.pretrain("micro", **settings, out=tmp_path), unbroken)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_resuming_with_other_workers_and_a_half_written_checkpoint(settings, unbroken, tmp_path):
    interrupt(settings, tmp_path, 18)
    last = tmp_path / "checkpoints/last.ckpt"
    last.write_bytes(last.read_bytes()[:5000])
    assert_same_run(qp.pretrain("micro", **settings | {"data.workers": 2}, out=tmp_path), unbroken)


def test_sigkill_then_the_same_command(settings, unbroken, tmp_path):
    (tmp_path / "c.yaml").write_text(to_yaml(qp.pretrain_config("micro", **settings, out=tmp_path / "run")))
    command = [sys.executable, "-m", "queuepretrain", "pretrain", tmp_path / "c.yaml", "--json"]
    with subprocess.Popen(command) as process:
        while not (tmp_path / "run/checkpoints/previous.ckpt").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "run/model").exists()
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "resuming" in finished.stderr
    assert json.loads(finished.stdout)["mean_recall"] == unbroken.metrics["mean_recall"]
    assert_same_run(qp.Run(tmp_path / "run"), unbroken)


def test_twenty_kills_at_random_moments_lose_nothing(settings, tmp_path):
    for name, every in {"killed": 2, "unbroken": None}.items():
        long = settings | {"train.steps": 200, "train.checkpoint_every": every, "train.validate_every": 20}
        (tmp_path / f"{name}.yaml").write_text(to_yaml(qp.pretrain_config("micro", **long, out=tmp_path / name)))
    command = [sys.executable, Path(__file__).parents[1] / "support/kill_repeatedly.py", "killed.yaml", "unbroken.yaml"]
    steps = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert (len(steps), steps) == (20, sorted(steps))
    assert len(set(steps)) > 10
    assert_same_run(qp.Run(tmp_path / "killed"), qp.Run(tmp_path / "unbroken"))


def test_a_full_disk_keeps_the_previous_checkpoint(settings, unbroken, tmp_path, monkeypatch):
    interrupt(settings, tmp_path, 6)

    def no_space(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", no_space)
        qp.pretrain("micro", **settings, out=tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["last.ckpt", "previous.ckpt"]
    assert_same_run(qp.pretrain("micro", **settings, out=tmp_path), unbroken)


def test_a_checkpoint_cannot_run_code(settings, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    interrupt(settings, tmp_path, 1)
    torch.save({"state_dict": Payload()}, tmp_path / "checkpoints/last.ckpt", pickle_module=pickle)
    with pytest.raises(qp.UserError, match="damaged"):
        qp.pretrain("micro", **settings, out=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_finished_run_is_never_overwritten(settings, unbroken, caplog):
    def contents():
        return {path: path.read_bytes() for path in unbroken.path.rglob("[!.]*") if path.is_file()}

    before = contents()
    qp.pretrain("micro", **settings, out=unbroken.path)
    assert "already finished" in caplog.text
    with pytest.raises(qp.UserError, match=r"finished run with train\.steps=30"):
        qp.pretrain("micro", **settings | {"train.steps": 31}, out=unbroken.path)
    with pytest.raises(qp.UserError, match="other data"):
        qp.pretrain("micro", **settings | {"data.train": settings["data.val"]}, out=unbroken.path)
    assert contents() == before


def test_a_strangers_folder_and_a_busy_one_are_refused(settings, tmp_path):
    with locked(qp.Run(tmp_path)), pytest.raises(qp.UserError, match="another process"):
        qp.pretrain("micro", **settings, out=tmp_path)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(qp.UserError, match="would be overwritten"):
        qp.pretrain("micro", **settings, out=tmp_path)
