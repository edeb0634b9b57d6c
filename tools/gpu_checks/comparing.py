"""What is noted of a run, and how far it may lie from the CPU's."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pytorch_lightning as pl
import torch
from torch import Tensor

import queuepretrain as qp
from queuepretrain.models.fast.switch import PLAIN_VARIABLE
from tools.gpu_checks.cases import ON_CPU, Cases, Settings

Errors = dict[str, float]  # each is relative to the size of the CPU's value

# Adam gives a full step to a gradient that is only rounding noise, so updates agree least.
TIGHT = {"loss": 2e-3, "gradient": 1e-2, "update": 0.1, "output": 1e-3}
LOOSE = {"loss": 5e-2, "gradient": 0.15, "update": 0.6, "output": 5e-2}
SETTLED_LOSS_SCALE = 128.0


class Trace(pl.Callback):
    """The weights before the first step and after the last. With `start`, the run begins from those."""

    def __init__(self, start: dict[str, Tensor] | None = None) -> None:
        self.start, self.end = start or {}, {}
        self.replayed_steps = 0

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler and not trainer.ckpt_path:  # fp16 would skip these few steps while its scale comes down
            scaler.load_state_dict(scaler.state_dict() | {"scale": SETTLED_LOSS_SCALE})

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        if trainer.global_step == 0 and self.start:  # fitted starts have signs that rounding may flip
            module.load_state_dict(self.start, strict=False)
        elif trainer.global_step == 0:
            state = module.state_dict().items()
            self.start = {name: value.to("cpu", copy=True) for name, value in state if isinstance(value, Tensor)}

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.end = {name: weight.detach().to("cpu", copy=True) for name, weight in module.named_parameters()}
        self.replayed_steps = module.replay.steps if module.replay else 0

    @property
    def update(self) -> Tensor:
        return torch.cat([(weight - self.start[name]).flatten() for name, weight in self.end.items()])


class Reference(NamedTuple):
    run: qp.Run
    trace: Trace
    outputs: Tensor

    @classmethod
    def of(cls, cases: Cases, settings: Settings) -> "Reference":
        """On the CPU in fp32, through the libraries' own code."""
        trace = Trace()
        with patch.dict(os.environ, {PLAIN_VARIABLE: "1"}):
            run = cases.train(settings | ON_CPU, trace)
            return cls(run, trace, outputs_of(qp.load(run, "cpu"), cases.photos))


def errors_from(reference: Reference, cases: Cases, settings: Settings, device: str, precision: str) -> Errors:
    """Of the same steps on `device`, and of the CPU's model when it is loaded there."""
    trace = Trace(reference.trace.start)
    run = cases.train(settings | {"train.accelerator": device, "train.precision": precision}, trace)
    if not run.metrics:
        raise AssertionError("it gave no validation scores")
    return {
        "loss": error_of(logged(run, "loss"), logged(reference.run, "loss")),
        "gradient": error_of(logged(run, "grad_norm")[:1], logged(reference.run, "grad_norm")[:1]),
        "update": error_of(trace.update, reference.trace.update),
        "output": error_of(outputs_of(qp.load(reference.run, device, precision), cases.photos), reference.outputs),
    }


def logged(run: qp.Run, name: str) -> Tensor:
    return torch.tensor([line.get(f"train/{name}", math.nan) for line in run.history() if "train/lr_share" in line])


def outputs_of(model: Any, photos: list[Path]) -> Tensor:
    """Embeddings, or a head's dense outputs. Captions and answers are made too, but a near tie may change them."""
    if model.task == "retrieval":
        if model.writes_captions:
            model.caption(photos, max_tokens=4)
        texts = [model.encode_texts(["a red circle", "a blue square on grey"])] if model.reads_text else []
        return torch.cat([model.encode_images(photos), *texts])
    dense: list[Tensor] = []
    model.network.register_forward_hook(lambda _, __, out: dense.extend(out if isinstance(out, tuple) else [out]))
    model.predict(photos, question="on" if model.task == "vqa" else None)
    return torch.cat([part.flatten().float().cpu() for part in dense])


def error_of(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def within(errors: Errors, limits: Errors) -> str:
    """The errors as text. NaN is past any limit."""
    text = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    if past := [f"{name} is past {limits[name]}" for name, error in errors.items() if not error <= limits[name]]:
        raise AssertionError(f"{' and '.join(past)}: {text}")
    return text
