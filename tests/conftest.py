import functools
import os

os.environ["HF_HUB_OFFLINE"] = "1"  # the tests make their own models and data

import pytest
import torch
from annotated_scenes import write_classes, write_coco, write_masks
from hypothesis import settings
from serving import TOKEN, Server

import queuepretrain as qp
from queuepretrain.cli.main import main
from queuepretrain.generated.scenes import random_scenes, write_captioned
from queuepretrain.generated.text_model import write_blank_text_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A folder with train.csv, val.csv and a blank text model."""
    folder = tmp_path_factory.mktemp("scenes")
    train = random_scenes(200, 0, (32, 32), most_things=1)
    write_captioned(folder / "train.csv", train)
    write_captioned(folder / "val.csv", random_scenes(60, 1, (32, 32), most_things=1))
    write_blank_text_model(folder / "text", [scene.caption for scene in train], width=32)
    return folder


@pytest.fixture(scope="session")
def small(scenes):
    """Settings that make the micro preset train in a moment."""
    return {
        "embed_dim": 16,
        "image.size": 32,
        "image.options": {"depth": 2, "embed_dim": 32, "num_heads": 2},
        "text.model": str(scenes / "text"),
        "data.train": str(scenes / "train.csv"),
        "data.val": str(scenes / "val.csv"),
        "train.batch_size": 16,
        "train.steps": 6,
        "train.accelerator": "cpu",
        "train.precision": "fp32",
    }


@pytest.fixture(scope="session")
def trained(small, tmp_path_factory):
    return qp.pretrain("micro", **small | {"train.steps": 200, "train.lr": 3e-3}, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def finetuned(trained, tmp_path_factory):
    """A task's run, fine-tuned from `trained` on first use, and its validation set."""

    @functools.cache
    def run_of(task):
        folder = tmp_path_factory.mktemp(task)
        write = {"classification": write_classes, "detection": write_coco, "segmentation": write_masks}[task]
        data = {"train": write(folder / "train", 100, 0), "val": write(folder / "val", 20, 1)}
        image = {} if task == "classification" else {"height": 64, "width": 96}
        loop = {"lr": 2e-3, "steps": 150, "batch_size": 8, "precision": "fp32", "accelerator": "cpu"}
        return qp.finetune(task=task, init=trained, data=data, image=image, train=loop, out=folder / "run"), data["val"]

    return run_of


@pytest.fixture(scope="session")
def coca(small, tmp_path_factory):
    settings = small | {"train.steps": 250, "train.lr": 3e-3, "text.lr": 1e-3, "caption.lr": 5e-3}
    return qp.pretrain("coca_micro", **settings, out=tmp_path_factory.mktemp("coca"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["QUEUEPRETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def server(small, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), small) as running:
        yield running


@pytest.fixture(scope="session")
def served(server, scenes, tmp_path_factory):
    """A finished job of each kind: its id, and its downloaded model."""
    folder, jobs = tmp_path_factory.mktemp("served"), {}

    def submit(kind, data, **settings):
        jobs[kind] = qp.submit(server.url, data, folder / kind, token=TOKEN, **settings)["job"], folder / kind

    submit("pretrain", scenes / "train.csv", train={"steps": 100, "lr": 3e-3}, **{"data.val": scenes / "val.csv"})
    submit("captions", scenes / "train.csv", preset="captions", train={"steps": 60}, caption={"lr": 1e-2})
    tuning = {"init": jobs["pretrain"][0], "image": {"height": 64, "width": 96}, "train.lr": 2e-3}
    submit("detection", write_coco(folder / "boxes", 40), task="detection", **tuning, train={"steps": 150})
    submit("segmentation", write_masks(folder / "masks"), task="segmentation", **tuning, train={"steps": 5})
    return jobs


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process and returns its exit code, stdout and stderr."""

    def call(*words):
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return call
