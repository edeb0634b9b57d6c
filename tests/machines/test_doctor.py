"""Each machine is played by torch's own answers about it, and by a stand-in for nvidia-smi."""

import json
import os
import sys
from importlib.metadata import version

import pytest
import torch

import queuepretrain as qp
from queuepretrain.commands import doctor
from queuepretrain.models import hardware, installation

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def play(listed, build, kernels=None):
        """`listed` is nvidia-smi's line. With `kernels`, torch sees the card."""
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(kernels))
        if kernels:
            name, capability, _ = listed.split(",")
            monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels)
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: tuple(map(int, capability.split("."))))

    hardware._announced_device.cache_clear()
    yield play
    hardware._announced_device.cache_clear()


@pytest.mark.parametrize(
    ("listed", "build", "kernels", "cause", "tag"),
    [
        ("GTX 1060, 6.1, 580.65.06", "13.0", CUDA_13, "no kernels for the GTX 1060. Run", "cu126"),
        ("RTX 5060, 12.0, 581.15", "12.6", CUDA_12_6, "no kernels for the RTX 5060. Run", "cu130"),
        ("RTX 3060, 8.6, 581.15", None, None, "built without CUDA", "cu130"),
        ("GTX 1060, 6.1, 560.94", None, None, "built without CUDA", "cu126"),
        ("RTX 5060, 12.0, 572.16", None, None, "driver to 580 or newer", "cu130"),
        ("Tesla T4, 7.5, 550.54.15", "13.0", None, "newer NVIDIA driver than the Tesla T4's 550", "cu126"),
        ("Tesla K80, 3.7, 470.82", None, None, "No known build", None),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_its_install_line(machine, cli, listed, build, kernels, cause, tag):
    machine(listed, build, kernels)
    code, out, _ = cli("doctor", "--json")
    report = json.loads(out)
    (problem,) = report["problems"]
    assert (code, report["device"], report["gpus"]) == (1, "cpu", [listed.split(",")[0]])
    assert cause in problem
    line = f"pip install torch=={version('torch').partition('+')[0]}+{tag} torchvision=="
    assert (line in problem and problem.endswith(f"/whl/{tag}")) == bool(tag)
    with pytest.raises(qp.UserError) as refusal:
        hardware.choose_device("cuda")
    assert str(refusal.value) == problem


def test_a_run_says_once_why_it_is_on_the_cpu(machine, small, tmp_path, caplog):
    machine("RTX 3060, 8.6, 581.15", None)
    assert qp.pretrain("micro", **small | {"train.accelerator": "auto", "train.steps": 1}, out=tmp_path / "a").metrics
    assert caplog.text.count("using the CPU, since torch") == caplog.text.count("pip install torch==") == 1


@pytest.mark.parametrize("capability", ["7.5", "8.9", "12.1", "13.0"])
def test_a_card_with_kernels_is_used(machine, capability):
    machine(f"a card, {capability}, 581.15", "13.0", CUDA_13)
    assert hardware.best_device() == (torch.device("cuda"), None)


def test_no_card_a_hidden_card_and_a_broken_driver_tool_are_no_problem(machine, monkeypatch, cli):
    machine("No devices were found", "13.0")
    code, out, _ = cli("doctor")
    assert (code, out.splitlines()[-1].split()) == (0, ["problems", "none"])
    machine("RTX 3060, 8.6, 581.15", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert qp.doctor()["problems"] == []


def test_a_mac_takes_its_gpu_in_fp32(machine, monkeypatch):
    machine("", None)
    with pytest.raises(qp.UserError, match="Apple's GPU"):
        hardware.choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device = hardware.choose_device()
    assert (device.type, hardware.choose_dtype("auto", device)) == ("mps", torch.float32)


def test_old_missing_and_broken_packages(monkeypatch):
    declared = {
        "Requires-Dist": ["numpy>=99", "pillow>=1", "absent", 'gone; sys_platform == "none"', 'gone; extra == "video"'],
        "Provides-Extra": ["video", "onnx", "dev"],
    }
    monkeypatch.setattr(doctor, "_declared", declared.get)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    report = qp.doctor()
    assert report["problems"][:2] == [
        f'numpy is at {version("numpy")}: pip install "numpy>=99"',
        'absent is missing: pip install "absent"',
    ]
    assert [problem.partition(" (")[0] for problem in report["problems"][2:]] == ["torch does not load"]
    assert report["features"] == {"video": 'no: in the project\'s folder, run pip install ".[video]"', "onnx": "yes"}


def test_compiling_is_refused_where_it_cannot_work(machine, small, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(qp.UserError, match=r"train\.compile cannot work here: .* install no-such-compiler"):
        qp.pretrain("micro", **small | {"train.compile": True}, out=tmp_path / "a")
    machine("GTX 1060, 6.1, 560.94", "12.6", CUDA_12_6)
    assert installation.compile_problem(torch.device("cuda")) == "Triton does not support the GTX 1060"
    machine("RTX 3060, 8.6, 581.15", "13.0", CUDA_13)
    monkeypatch.setattr(installation, "find_spec", lambda _: None)
    monkeypatch.setattr(sys, "platform", "win32")
    assert installation.compile_problem(torch.device("cuda")).endswith("pip install triton-windows")


def test_fp16_on_a_cpu_trains_in_bf16_and_so_does_its_teacher(small, trained, tmp_path):
    settings = small | {"teacher.model": trained.path, "train.steps": 2}
    runs = [qp.pretrain("micro", **settings | {"train.precision": one}, out=tmp_path / one) for one in ("fp16", "bf16")]
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1
