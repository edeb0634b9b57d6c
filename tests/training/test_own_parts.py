"""A user's own loss, augmentation, loggers, callbacks and DataLoaders."""

import csv

import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import queuepretrain as qp


class LearnedScale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.mix = torch.nn.Parameter(torch.tensor(10.0)), torch.nn.Linear(16, 16)

    def forward(self, image, text, ids):
        logits = self.scale * (image + 0.01 * self.mix(image)) @ text.T
        return functional.cross_entropy(logits, torch.arange(len(image))), {"scale": self.scale}


def plain_function(image, text, ids):
    return functional.cross_entropy(10 * image @ text.T, torch.arange(len(image)))


def test_all_of_an_own_losss_parameters_train_and_its_figures_are_logged(small, tmp_path):
    loss = LearnedScale()
    before = [parameter.detach().clone() for parameter in loss.parameters()]
    settings = small | {"train.steps": 80, "train.lr": 3e-3, "train.weight_decay": 0}
    run = qp.pretrain("micro", **settings, loss=loss, out=tmp_path)
    assert not any(map(torch.equal, before, loss.parameters(), strict=True))
    assert run.metrics["mean_recall"] > 25  # chance is about 9
    assert run.history()[0]["train/scale"] == pytest.approx(10, abs=0.1)
    assert "| Loss | LearnedScale |" in (run.model / "README.md").read_text()


def test_a_run_with_own_parts_resumes_only_with_them(small, tmp_path, cli):
    own = {"loss": plain_function, "augment": v2.ColorJitter(0.4)}
    whole = qp.pretrain("micro", **small, **own, out=tmp_path / "whole")
    settings = small | {"train.checkpoint_every": 2, "out": tmp_path / "run"}

    def fail(trainer, *_):
        if trainer.global_step == 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        qp.pretrain("micro", **settings, **own, callbacks=[pl.callbacks.LambdaCallback(on_train_batch_start=fail)])
    with pytest.raises(qp.UserError, match=r"own\.augment=ColorJitter"):
        qp.pretrain("micro", **settings, loss=plain_function)
    assert "from Python" in cli("pretrain", tmp_path / "run/config.yaml")[2]
    runs = (
        whole,
        qp.pretrain("micro", **settings, **own),
        qp.pretrain("micro", **small, loss=plain_function, out=tmp_path / "b"),
    )
    unbroken, resumed, unaugmented = ((run.model / "model.safetensors").read_bytes() for run in runs)
    assert unbroken == resumed != unaugmented


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"augment": lambda pixels: pixels / 255}, "uint8 pixels"),
        ({"augment": v2.CenterCrop(8)}, r"\[3, 32, 32\]"),
        ({"loss": lambda image, text, ids: (image * text).sum(1)}, "one number"),
        ({"loss": plain_function, "queue.size": 64}, "are for loss.kind=infonce"),
        ({"loss": plain_function, "train.devices": 2}, "torchrun"),
        ({"logger": "wandb"}, "set train.logger"),
        ({"callbacks": [print]}, "Callback"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(small, tmp_path, own, message):
    with pytest.raises(qp.UserError, match=message):
        qp.pretrain("micro", **small | own, out=tmp_path)


def test_an_own_logger_gets_the_runs_lines_and_lightnings_callbacks_work(small, tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path / "csv")
    stop = pl.callbacks.EarlyStopping("val/mean_recall", min_delta=100, patience=1, mode="max")
    keep = pl.callbacks.ModelCheckpoint(tmp_path / "kept", monitor="val/mean_recall", mode="max")
    settings = small | {"train.steps": 99, "train.validate_every": 2, "train.log_every": 1}
    run = qp.pretrain("micro", **settings, logger=logger, callbacks=[stop, keep], out=tmp_path / "run")
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logged = [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]
    assert logged == run.history()
    assert (run.is_finished, run.history()[-1]["step"], len(list((tmp_path / "kept").iterdir()))) == (True, 4, 1)


def test_mlflow_by_a_setting(small, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    import mlflow

    run = qp.pretrain("micro", **small | {"train.logger": "mlflow"}, out=tmp_path / "run")
    stored = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").get_run((run.path / "mlflow_id.txt").read_text())
    assert stored.data.metrics["val/text_to_image_R_at_5"] == run.metrics["text_to_image_R@5"]
    assert stored.data.params["train.steps"] == "6"


def test_wandb_by_a_setting(small, tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    for name, value in (settings | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    run = qp.pretrain("micro", **small | {"train.logger": "wandb"}, out=tmp_path / "run")
    assert wandb.run is None
    wandb.teardown()
    (record,) = run.path.glob(f"wandb/offline-*/run-{(run.path / 'wandb_id.txt').read_text()}.wandb")
    assert all(text in record.read_bytes() for text in (b"val/mean_recall", b"train.steps"))


def test_plain_dataloaders_get_the_closed_form_start_and_recall(small, scenes, trained, tmp_path):
    def loader(name, collate):
        with (scenes / name).open() as file:
            pairs = [(scenes / row["image"], row["caption"]) for row in csv.DictReader(file)]
        return DataLoader(pairs, 20, collate_fn=collate)

    recalls = []
    for pairs in (0, 200):
        config = qp.pretrain_config("micro", init=trained, queue={"size": 8}, train={"closed_form_pairs": pairs})
        encoder = qp.DualEncoder.from_config(config)
        torch.nn.init.normal_(encoder.image.projection.weight)
        encoder.is_aligned = False
        module, collate = qp.PretrainModule(config, encoder), qp.PairCollator(config, encoder)
        trainer = pl.Trainer(
            max_steps=1, limit_train_batches=1, accelerator="cpu", logger=False, enable_checkpointing=False
        )
        trainer.fit(module, loader("train.csv", collate), loader("val.csv", collate))
        recalls.append(module.scores["mean_recall"])
    assert recalls[1] > recalls[0] + 15
    qp.save_pretrained(tmp_path / "model", module)
    assert qp.evaluate(tmp_path, scenes / "val.csv")["mean_recall"] == pytest.approx(recalls[1], abs=0.5)
