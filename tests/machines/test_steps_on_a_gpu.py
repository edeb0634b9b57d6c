"""What a step asks of a GPU, and the command that checks a real one."""

import importlib
import re
import sys
import time
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import get_args

import cpu_graphs
import pytest
import pytorch_lightning as pl
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

import queuepretrain as qp
from queuepretrain.config.names import TaskName
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.augment import apply_views, random_views
from queuepretrain.models.heads.format_1.detector import FcosDetector
from queuepretrain.models.heads.format_1.fcos_loss import NO_BOX, fcos_loss
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.timm_backbone import create_backbone
from queuepretrain.models.towers.tower import Projection
from queuepretrain.training import loop
from queuepretrain.training.optim.optimizer import TowerOptimizer


@pytest.mark.parametrize("counts", [(0, 0), (1, 0), (9, 4)])
def test_the_detection_loss_and_its_gradients_are_torchvisions(counts):
    tower = ImageTower(*create_backbone("test_vit", False, (256, 384), {"depth": 1}))
    detector, targets = FcosDetector(tower, 3, 100), []
    for count in counts:
        corners = torch.rand(count, 2) * 100
        boxes = torch.cat([corners, corners + 8 + torch.rand(count, 2) * torch.linspace(30, 280, count)[:, None]], 1)
        targets.append({"boxes": boxes, "labels": torch.randint(NO_BOX if count > 1 else 0, 3, (count,))})
    shapes = {"cls_logits": 3, "bbox_regression": 4, "bbox_ctrness": 1}
    raw = {name: (2 * torch.randn(2, len(detector.anchors), width)).requires_grad_() for name, width in shapes.items()}

    def outputs():
        return raw | {"bbox_regression": raw["bbox_regression"].relu()}

    kept = [{key: value[target["labels"] != NO_BOX] for key, value in target.items()} for target in targets]
    theirs = sum(detector.fcos.compute_loss(kept, outputs(), [detector.anchors] * 2, detector.level_sizes).values())
    ours = fcos_loss(outputs(), detector.anchors, detector.level_sizes, targets)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(raw.values())) for loss in (ours, theirs)))


def test_crops_on_apples_gpu_are_the_same(monkeypatch):
    pixels, views = torch.rand(16, 3, 8, 12), random_views(16, 0.9, True, torch.device("cpu"))
    expected = apply_views(pixels, views)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    torch.testing.assert_close(apply_views(pixels, views), expected)


@pytest.fixture(scope="module")
def checks():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        return importlib.import_module("tools.gpu_checks.checks")


@pytest.fixture(scope="module")
def cases(checks, tmp_path_factory):
    cases = checks.Cases(tmp_path_factory.mktemp("gpu_checks"))
    return cases, cases.pretraining() | cases.finetuning()


class Enough(Exception):
    pass


@pytest.mark.parametrize("name", ["coca", "clicks", "teacher", *get_args(TaskName)])
def test_a_step_stays_on_the_gpu_and_never_waits_for_it(checks, cases, name):
    """Fake CUDA tensors have no values, so `item` or `nonzero` raises. So does meeting a tensor of the CPU."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def on_gpu(tensor):
        return FakeTensor(mode, tensor.detach().to("meta"), torch.device("cuda", 0))

    def fake_steps(trainer, module, batch, _):
        for term in getattr(module, "each_term", ()):  # these are read from disk
            batch, term.additions = batch | term.additions(batch), lambda _: {}
        module.cpu = lambda: module  # for Lightning's teardown
        for layer in module.modules():
            for key, weight in layer.named_parameters(recurse=False):
                layer._parameters[key] = on_gpu(weight).requires_grad_(weight.requires_grad)
            layer._buffers.update({key: on_gpu(buffer) for key, buffer in layer.named_buffers(recurse=False)})
            if isinstance(layer, torch.nn.Embedding):
                layer.sparse = False  # as under DDP
        optimizer, batch = module.configure_optimizers(), tree_map_only(torch.Tensor, on_gpu, batch)
        with mode:
            loss = module.training_step(batch, 0)
            for weight in module.parameters():  # torch's backward pass would look for the real card
                weight.grad = torch.zeros_like(weight)
            optimizer.step()
            with pytest.raises(Exception, match="local_scalar_dense"):
                loss.item()
        assert optimizer.grad_norm.is_cuda
        raise Enough

    with pytest.raises(Enough):
        cases[0].train(
            cases[1][name] | checks.CROPS | {"train.accelerator": "cpu"},
            pl.callbacks.LambdaCallback(on_train_batch_start=fake_steps),
        )


def with_and_without_graphs(checks, cases, settings):
    """The runs' losses and traces."""
    settings = settings | checks.CROPS | {"train.accelerator": "cpu", "train.precision": "fp32", "train.steps": 10}
    eager = checks.Trace()
    plain, graphed = cases.train(settings, eager), checks.Trace(eager.start)
    turn_on = pl.callbacks.LambdaCallback(on_fit_start=lambda _, module: setattr(module, "replays", True))
    run = cases.train(settings, [graphed, turn_on])
    return (checks.logged(plain, "loss"), checks.logged(run, "loss")), (eager, graphed)


@pytest.mark.parametrize("name", ["contrastive", "muon", "coca", "clicks", "teacher", *get_args(TaskName)])
def test_replayed_steps_are_the_plain_ones(checks, cases, name, monkeypatch):
    """With simulated graphs. What a step left to Python, such as its learning rate, would stay as it was recorded."""
    cpu_graphs.install(monkeypatch)
    losses, (eager, graphed) = with_and_without_graphs(checks, cases[0], cases[1][name])
    assert (eager.replayed_steps, graphed.replayed_steps >= 3) == (0, True)
    assert checks.error_of(*losses) < 1e-3
    assert checks.error_of(graphed.update, eager.update) < 0.02


def test_a_step_that_fills_a_third_of_the_card_is_not_replayed(checks, cases, monkeypatch):
    cpu_graphs.install(monkeypatch, free_bytes=2**31)
    assert with_and_without_graphs(checks, cases[0], cases[1]["contrastive"])[1][1].replayed_steps == 0


@pytest.mark.parametrize(
    ("settings", "is_default"),
    [
        ({}, True),
        ({"preset": "coca_micro"}, True),
        ({"train.cuda_graphs": False}, False),
        ({"image.model": "test_resnet", "image.options": {}}, False),
        ({"train.chunk_size": 8}, False),
        ({"train.compile": True}, False),
        ({"augment": torch.clone}, False),
        ({"loss": lambda image, text, ids: image.sum()}, False),
        ({"callbacks": pl.Callback()}, False),
    ],
)
def test_graphs_are_the_default_where_a_step_runs_only_our_code(cases, monkeypatch, settings, is_default):
    choose = loop.uses_graphs

    def on_each_device(task, _, has_callbacks):
        assert [choose(task, torch.device(name), has_callbacks) for name in ("cuda", "cpu")] == [is_default, False]
        raise Enough

    monkeypatch.setattr(loop, "uses_graphs", on_each_device)
    with pytest.raises(Enough):
        qp.pretrain(**cases[0].micro | {"train.cuda_graphs": None} | settings, out=cases[0].fresh_folder())


def test_the_checks_notice_a_dense_head_whose_rate_stays_as_recorded(checks, cases, monkeypatch):
    cpu_graphs.install(monkeypatch)
    monkeypatch.setattr(TowerOptimizer, "at_rates", lambda *_: nullcontext())
    eager, graphed = with_and_without_graphs(checks, cases[0], cases[1]["detection"])[1]
    assert checks.error_of(graphed.update, eager.update) > checks.TIGHT["update"]


def test_graphs_are_refused_without_a_cuda_gpu(cases):
    with pytest.raises(qp.UserError, match="needs one CUDA GPU"):
        cases[0].train(cases[1]["contrastive"] | {"train.accelerator": "cpu", "train.cuda_graphs": True})


def test_the_gpu_checks_cover_every_objective_and_task(cases):
    assert {*get_args(PretrainConfig.model_fields["objective"].annotation), *get_args(TaskName)} <= set(cases[1])


def test_they_pass_on_the_cpu_and_fail_for_a_wrong_gradient(checks, cases, monkeypatch, capsys):
    cases, settings = cases[0], cases[1]["contrastive"]
    reference = cache(partial(checks.Reference.of, cases, settings))
    check = partial(checks.agrees, reference, cases, settings, "cpu", "fp32")
    assert checks.passes("sound", check)
    project = Projection.forward
    monkeypatch.setattr(Projection, "forward", lambda self, pooled: project(self, (pooled + pooled.detach()) / 2))
    assert not checks.passes("faulty", check)
    assert re.search(r"\| faulty \| FAILED \| .*gradient is past", capsys.readouterr().out)


def test_a_part_that_hangs_is_ended_at_its_deadline(checks, tmp_path, monkeypatch):
    command = importlib.import_module("tools.gpu_checks.__main__")
    scripts = {"training": "import time; time.sleep(60)", "compile": "pass", "track": "raise SystemExit(1)"}
    monkeypatch.setattr(command, "command_of", lambda part, *_: [sys.executable, "-Sc", scripts[part]])
    monkeypatch.setitem(command.DEADLINES, "training", 0.2)
    outcomes = command.run_parts(list(scripts), "cuda", tmp_path, time.monotonic())
    assert outcomes == {"training": "FAILED: out of time", "compile": "ok", "track": "FAILED"}
