"""Real gloo processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import timm
import torch
from annotated_scenes import write_classes, write_coco
from click_logs import write_log
from safetensors.torch import load_file

import queuepretrain as qp
from queuepretrain.config.loader import to_yaml
from queuepretrain.config.schema import LoopConfig
from queuepretrain.training import ranks

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """As each rank has. The fitted starting weights round differently with another number."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_same_update(run, alone):
    weights = [load_file(one.model / "model.safetensors") for one in (run, alone)]
    # A key's bias cannot change a softmax, so its gradient is rounding noise, which Adam scales up.
    names = [name for name in weights[0] if not name.endswith(("key.bias", "qkv.bias"))]
    for name in names:  # and so for a stray element elsewhere; a wrong gradient moves them all by about 1e-3
        difference = (weights[0][name] - weights[1][name]).abs().float()
        assert (difference.mean() < 2e-6, difference.max() < 3e-4) == (True, True), name
    norms = [[line["train/grad_norm"] for line in one.history() if "train/grad_norm" in line] for one in (run, alone)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)  # Adam would hide a factor of 2
    assert run.metrics == pytest.approx(alone.metrics, abs=1e-3)


@pytest.fixture(scope="module")
def settings(small):
    return small | {"train.optimizer": "adamw", "train.log_every": 2, "queue.size": 64, "text.word_lr": 1e-3}


def write_config(folder, preset, settings):
    (folder / "c.yaml").write_text(to_yaml(qp.pretrain_config(preset, **settings, out=folder / "run")))
    return ["-m", "queuepretrain", "pretrain", str(folder / "c.yaml"), "--json"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def start_as_slurm_would(command):
    """For `srun -n 2 -N 1` within a job of three nodes."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    job |= {"SLURM_NNODES": "3", "SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "test"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    places = [ONE_THREAD | job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    return [subprocess.Popen([sys.executable, *command], env=place, **pipes) for place in places]


def test_two_ranks_of_16_are_one_of_32(settings, trained, tmp_path):
    settings = settings | {"teacher.model": trained.path, "teacher.queue_size": 48, "cache.folder": tmp_path / "cache"}
    run = qp.pretrain("micro", **settings | {"train.devices": 2}, out=tmp_path / "two")
    alone = qp.pretrain("micro", **settings | {"train.batch_size": 32}, out=tmp_path / "one")
    assert_same_update(run, alone)
    states = [torch.load(one.checkpoints / "last.ckpt", weights_only=True)["state_dict"] for one in (run, alone)]
    assert torch.equal(*(state["terms.contrastive.loss.text_queue.ids"] for state in states))
    assert [line["step"] for line in run.history()] == [2, 4, 6, 6]


def test_coca_on_two_torchrun_nodes(settings, tmp_path):
    command, port = write_config(tmp_path, "coca_micro", settings), free_port()
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    nodes = [
        subprocess.Popen([*launch, f"--node-rank={n}", *command], env=ONE_THREAD, stdout=subprocess.PIPE) for n in "01"
    ]
    printed = [node.communicate(timeout=120)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    assert (json.loads(printed[0])["out"], printed[1]) == (str(tmp_path / "run"), b"")
    alone = qp.pretrain("coca_micro", **settings | {"train.batch_size": 32}, out=tmp_path / "one")
    assert_same_update(qp.Run(tmp_path / "run"), alone)


def test_clicks_under_slurm(settings, scenes, tmp_path):
    settings = settings | {"data.train": write_log(scenes, tmp_path / "log.csv", words=True)}
    for rank in start_as_slurm_would(write_config(tmp_path, "clicks_micro", settings)):
        errors = rank.communicate(timeout=120)[1]
        assert rank.returncode == 0, errors
    alone = qp.pretrain("clicks_micro", **settings | {"train.batch_size": 32}, out=tmp_path / "one")
    assert_same_update(qp.Run(tmp_path / "run"), alone)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_gloo_thread_outlives_the_interpreter(settings, tmp_path):
    """One that does can abort a rank that has finished."""
    script = (
        "import atexit, glob; from queuepretrain.cli.main import run; "
        "atexit.register(lambda: print([open(name).read() for name in glob.glob('/proc/self/task/*/comm')])); run()"
    )
    command = write_config(tmp_path, "micro", settings | {"train.steps": 2})
    for rank in start_as_slurm_would(["-c", script, *command[2:]]):
        output, errors = rank.communicate(timeout=120)
        assert rank.returncode == 0, errors
        assert (threads := output.splitlines()[-1]).startswith("['") and "gloo" not in threads, threads


def test_fine_tuning_with_uneven_validation(trained, tmp_path):
    data = {"train": write_classes(tmp_path / "train", 40), "val": write_classes(tmp_path / "val", 23, 1)}
    common = {"task": "classification", "init": trained, "data": data, "image": {"min_crop": 1, "flip": False}}
    common |= {"train.steps": 4, "train.precision": "fp32", "train.accelerator": "cpu"}
    run = qp.finetune(**common, train={"devices": 2, "batch_size": 8}, out=tmp_path / "two")
    assert_same_update(run, qp.finetune(**common, train={"batch_size": 16}, out=tmp_path / "one"))


def test_a_detector_counts_the_classes_of_all_ranks(trained, tmp_path):
    coco = write_coco(tmp_path / "set")
    image, loop = {"size": 32, "min_crop": 1}, {"devices": 2, "batch_size": 4, "steps": 1, "accelerator": "cpu"}
    data = {"train": coco, "holdout": 0}  # one step sees all eight images
    run = qp.finetune(task="detection", init=trained, data=data, image=image, train=loop, out=tmp_path / "run")
    assert (qp.load(run).network.rarity.counts - 1).sum() == len(json.loads(coco.read_text())["annotations"])


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGKILL, 2), (signal.SIGTERM, 143)], ids=["killed", "asked"])
def test_one_rank_ends_the_job_and_one_process_resumes_it(settings, tmp_path, stop, code):
    settings = settings | {"train.steps": 40, "train.lr": 3e-5, "text.lr": 3e-5, "text.word_lr": 1e-4}
    first, second = start_as_slurm_would(write_config(tmp_path, "micro", settings))
    while not Path(tmp_path, "run/checkpoints/last.ckpt").exists() and first.poll() is None:
        time.sleep(0.005)
    second.send_signal(stop)
    errors = first.communicate(timeout=60)[1]
    second.communicate(timeout=60)
    assert (first.returncode, "Traceback" in errors, "the same command resumes" in errors) == (code, False, True), (
        errors
    )
    resumed = qp.pretrain("micro", **settings | {"data.workers": 1}, out=tmp_path / "run")
    assert_same_update(resumed, qp.pretrain("micro", **settings | {"train.batch_size": 32}, out=tmp_path / "one"))


@pytest.mark.parametrize(("tasks", "spread"), [("3", "2,1"), ("4", "3,1")])
def test_ranks_spread_unevenly_over_nodes_are_refused(settings, tmp_path, monkeypatch, tasks, spread):
    for name, value in {
        "PROCID": "0",
        "STEP_NUM_TASKS": tasks,
        "STEP_NUM_NODES": "2",
        "STEP_TASKS_PER_NODE": spread,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(qp.UserError, match="--ntasks-per-node"):
        qp.pretrain("micro", **settings, out=tmp_path)


@pytest.mark.parametrize("model", ["test_efficientnet", "mobilenetv3_small_050", "regnetx_002", "test_resnet"])
def test_sharing_batch_norm_among_gpus_leaves_the_same_network(model):
    plugins = ranks.trainer_options(LoopConfig(devices=2, accelerator="cpu"), torch.device("cuda"))["plugins"]
    (sharing,) = [plugin for plugin in plugins if isinstance(plugin, pl.plugins.LayerSync)]
    network, pixels = timm.create_model(model).eval(), torch.randn(2, 3, 32, 32)
    expected, names = network(pixels), list(network.state_dict())
    for change in (sharing.apply, sharing.revert):
        network = change(network)
        assert torch.equal(network(pixels), expected) and list(network.state_dict()) == names
        assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in network.modules())


def test_lightning_does_not_ask_the_ranks_before_each_step(monkeypatch):
    asked, trainer = [], pl.Trainer(accelerator="cpu", logger=False)
    monkeypatch.setattr(torch.distributed, "broadcast", lambda *_, **__: asked.append(True))
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()
    ranks.skip_lightnings_vote(trainer)
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()
    assert asked == [True]
