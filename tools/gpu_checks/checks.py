"""The checks of one part, in this process: python -m tools.gpu_checks.checks PART DEVICE FOLDER"""

import logging
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, suppress
from functools import cache, partial
from io import StringIO
from pathlib import Path
from typing import Any, get_args

import pytorch_lightning as pl
import torch

from queuepretrain.config.names import TaskName
from queuepretrain.data.batching.augment import apply_views, random_views
from queuepretrain.errors import TrainingInterrupted
from queuepretrain.models.hardware import has_native_bf16
from queuepretrain.models.installation import compile_problem
from queuepretrain.process import tune_process
from queuepretrain.training.optim import muon
from tools.gpu_checks.cases import CROPS, Cases, Settings
from tools.gpu_checks.comparing import LOOSE, TIGHT, Reference, Trace, error_of, errors_from, logged, within

Check = tuple[str, Callable[[], str]]  # a name, and a function that gives its figures or raises

NEVER_WAIT = ("contrastive", "muon", "coca", "clicks", "teacher", *get_args(TaskName))
NEVER_REPLAYED = ("adapt", "momentum, in chunks", "frozen, checkpointed")
BUDGET_GB = 1


class SkippedError(Exception):
    pass


def training_checks(cases: Cases, device: str) -> Iterator[Check]:
    every = cases.pretraining() | cases.finetuning()
    for name, settings in every.items():
        reference = cache(partial(Reference.of, cases, settings))
        for precision in precisions(device):
            yield f"{name}, {precision}", partial(agrees, reference, cases, settings, device, precision)
    yield "crops", partial(crops_agree, device)
    yield "resume", partial(resumes, cases, device)
    for name in NEVER_WAIT:
        yield f"{name}: no step waits", partial(never_waits, cases, every[name], device)
    yield "train.memory_gb", partial(keeps_to_its_budget, cases, device, compiled=False)


def graph_checks(cases: Cases, device: str) -> Iterator[Check]:
    every = cases.pretraining() | cases.finetuning()
    for name, settings in every.items():
        if name not in NEVER_REPLAYED:
            yield f"{name}, replayed", partial(replays, cases, settings, device)
    yield "fp16, replayed", partial(replays, cases, cases.micro | {"train.precision": "fp16"}, device)
    yield "momentum, replayed", partial(replays, cases, cases.micro | {"queue.method": "momentum"}, device)
    yield "clips, replayed", partial(replays, cases, cases.micro | {"image.frames": 2}, device)
    yield "dropped patches, replayed", partial(replays, cases, cases.micro | {"image.patch_drop": 0.5}, device)
    yield "frozen, replayed", partial(replays, cases, cases.micro | {"text.freeze": "all"}, device)
    if device == "cuda" and has_native_bf16(torch.device(device)):
        yield "bf16, replayed", partial(replays, cases, cases.micro | {"train.precision": "bf16"}, device)
    yield "resume, replayed", partial(resumes, cases, device, graphs=True)


def compile_checks(cases: Cases, device: str) -> Iterator[Check]:
    def if_it_compiles(check: Callable[[], str]) -> str:
        if problem := compile_problem(torch.device(device)):
            raise SkippedError(problem)
        return check()

    reference, settings = partial(Reference.of, cases, cases.micro), cases.micro | {"train.compile": True}
    yield "compiled", partial(if_it_compiles, partial(agrees, reference, cases, settings, device, "auto"))
    yield "train.memory_gb, compiled", partial(if_it_compiles, partial(keeps_to_its_budget, cases, device, True))


def precisions(device: str) -> list[str]:
    """Lightning has no fp16 on a CPU, and cards before Ampere have no bf16."""
    if device == "cpu":
        return ["fp32", "bf16"]
    return ["fp32", "fp16"] + ["bf16"] * has_native_bf16(torch.device(device))


def agrees(reference: Callable[[], Reference], cases: Cases, settings: Settings, device: str, precision: str) -> str:
    limits = TIGHT if precision == "fp32" else LOOSE
    return within(errors_from(reference(), cases, settings, device, precision), limits)


def crops_agree(device: str) -> str:
    pixels = torch.randint(256, (8, 3, 32, 48), dtype=torch.uint8)
    views = random_views(8, 0.5, True, torch.device(device))
    found = apply_views(pixels.to(device), views).cpu()
    return within({"output": error_of(found, apply_views(pixels, views.cpu()))}, TIGHT)


def require_graphs(device: str) -> None:
    if device != "cuda":
        raise SkippedError("only CUDA has graphs")


def replays(cases: Cases, settings: Settings, device: str) -> str:
    """Against the same device without graphs, with random crops and a learning rate that changes in each step."""
    require_graphs(device)
    settings = {"train.precision": "fp32"} | settings | CROPS | {"train.accelerator": device, "train.steps": 24}
    eager = Trace()
    plain, graphed = cases.train(settings | {"train.cuda_graphs": False}, eager), Trace(eager.start)
    run = cases.train(settings | {"train.cuda_graphs": True}, graphed)
    if graphed.replayed_steps < 6:
        raise AssertionError(f"only {graphed.replayed_steps} steps were replayed")
    errors = {
        "loss": error_of(logged(run, "loss"), logged(plain, "loss")),
        "gradient": error_of(logged(run, "grad_norm"), logged(plain, "grad_norm")),
        "update": error_of(graphed.update, eager.update),
    }
    limits = TIGHT if settings["train.precision"] == "fp32" else LOOSE
    return f"{graphed.replayed_steps} of 24 steps: {within(errors, limits)}"


def resumes(cases: Cases, device: str, graphs: bool = False) -> str:
    """With the device's own precision, loader workers and random draws."""
    if graphs:
        require_graphs(device)
    settings = cases.micro | CROPS | {"train.accelerator": device, "train.steps": 20, "text.dropout": 0.1}
    settings |= {"data.workers": 1 if device == "cpu" else None, "train.cuda_graphs": graphs}
    whole = Trace()
    unbroken = cases.train(settings, whole)

    def stop(trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == 9:
            signal.raise_signal(signal.SIGTERM)

    settings, pieces = settings | {"out": cases.fresh_folder()}, Trace(whole.start)
    with suppress(TrainingInterrupted):
        cases.train(settings, [pieces, pl.callbacks.LambdaCallback(on_train_batch_start=stop)])
        raise AssertionError("SIGTERM did not stop it")
    saved = torch.load(settings["out"] / "checkpoints/last.ckpt", "cpu", weights_only=True)["global_step"]
    if saved != 10:
        raise AssertionError(f"it saved step {saved}, and was stopped in step 10")
    resumed = cases.train(settings, pieces)
    loss = error_of(logged(resumed, "loss"), logged(unbroken, "loss"))
    return within({"loss": loss, "update": error_of(pieces.update, whole.update)}, TIGHT)


def never_waits(cases: Cases, settings: Settings, device: str) -> str:
    if device != "cuda":
        raise SkippedError("only CUDA reports its waits")

    def watch(trainer: pl.Trainer, *_: Any) -> None:
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step == 2 else "default")

    unwatch = partial(torch.cuda.set_sync_debug_mode, "default")
    hooks = pl.callbacks.LambdaCallback(
        on_train_batch_start=watch, on_train_batch_end=lambda *_: unwatch(), on_exception=lambda *_: unwatch()
    )
    cases.train(settings | CROPS | {"train.accelerator": device, "train.log_every": 99}, hooks)
    return ""


def keeps_to_its_budget(cases: Cases, device: str, compiled: bool) -> str:
    if device != "cuda":
        raise SkippedError("it is a budget of CUDA memory")
    tower = {"depth": 4, "embed_dim": 384, "num_heads": 6}  # about 12 MB a pair, so the budget is what limits the batch
    large = {"image.size": 224, "image.options": tower, "text.freeze": "all", "queue.size": 2**16}
    run = cases.train(cases.micro | large | {"train.memory_gb": BUDGET_GB, "train.compile": compiled})
    batch, peak = run.started_with()["settings"]["train.batch_size"], float(logged(run, "peak_memory_mb").max())
    figures = f"a batch of {batch} took {peak:.0f} MB"
    if not 0.4 < peak / (1024 * BUDGET_GB) <= 1:
        raise AssertionError(f"{figures} of {BUDGET_GB} GB")
    return figures


def passes(name: str, check: Callable[[], str]) -> bool:
    """Prints the check's row."""
    try:
        with redirect_stderr(StringIO()):
            result, details = "ok", check()
    except SkippedError as reason:
        result, details = "skipped", str(reason)
    except Exception as error:
        result, details = "FAILED", " ".join(f"{error!s:.300}".split())
        if not isinstance(error, AssertionError):
            traceback.print_exc()
    print(f"| {name} | {result} | {details} |", flush=True)
    return result != "FAILED"


def main(part: str, device: str, folder: str) -> int:
    tune_process()
    logging.getLogger("queuepretrain").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # tiny models gain nothing from more
    torch.backends.cudnn.allow_tf32 = False  # or fp32's convolutions would keep 10 bits
    if device != "cpu":  # the CPU's shortcut through Muon is another rule, so the reference does without it
        muon._whiten = lambda matrices, *_: muon.orthogonalised(matrices)
    checks = {"training": training_checks, "graphs": graph_checks, "compile": compile_checks}[part]
    with redirect_stderr(StringIO()):
        listed = list(checks(Cases(Path(folder)), device))
    results = [passes(name, check) for name, check in listed]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
