"""A run of format 1 keeps the defaults and the heads that it began with."""

import json
from dataclasses import replace

import pytest
from annotated_scenes import write_coco
from safetensors.torch import load_file

import queuepretrain as qp
from queuepretrain.commands import sweep
from queuepretrain.tasks.splits import read_annotated_splits

TUNED_ON_SENTENCES = "sentence-transformers/all-distilroberta-v1"


def begun(folder, settings, digest="0"):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "settings": settings, "data": digest}))
    return folder


@pytest.mark.parametrize(
    ("preset", "former"), [("tiny", "distilbert/distilroberta-base"), ("deit_roberta", "FacebookAI/roberta-base")]
)
def test_a_stopped_run_keeps_its_presets_text_tower(tmp_path, preset, former):
    out = begun(tmp_path / "run", {"text.model": former})
    assert qp.pretrain_config(preset, out=out).text.model == former
    assert qp.pretrain_config(preset, out=tmp_path / "new").text.model == TUNED_ON_SENTENCES
    assert qp.pretrain_config(preset, out=out, text={"model": "other"}).text.model == "other"


def test_a_tower_that_was_typed_must_be_typed_again(tmp_path):
    out = begun(tmp_path / "run", {"text.model": "FacebookAI/xlm-roberta-base"})
    assert qp.pretrain_config("tiny", out=out).text.model == TUNED_ON_SENTENCES


def test_every_cell_of_a_stopped_sweep_keeps_it(tmp_path, monkeypatch):
    begun(tmp_path / "batch32-noqueue-seed0", {"text.model": "distilbert/distilroberta-base"})
    monkeypatch.setattr(sweep, "_cells", lambda drafts, _: towers.update(d.config.text.model for d in drafts) or [])
    monkeypatch.setattr(sweep, "write_report", lambda *_: None)
    towers = set()
    qp.sweep("tiny", out=tmp_path, data={"train": "pairs.csv"})
    assert towers == {"distilbert/distilroberta-base"}


@pytest.mark.parametrize(("task", "part"), [("detection", "fcos."), ("segmentation", "fuse.")])
def test_a_stopped_detector_or_segmenter_keeps_its_head_and_its_rates(tmp_path, task, part):
    image = {"size": 32, "options": {"depth": 1, "embed_dim": 8, "num_heads": 2, "patch_size": 8}}
    data = {"train": write_coco(tmp_path / "set"), "holdout": 0}
    settings = {"task": task, "init": "random", "image": image, "data": data, "train.steps": 1}
    splits = read_annotated_splits(qp.finetune_config(**settings))
    former = {"head.lr": 2e-3, "image.min_crop": 0.5}
    out = begun(tmp_path / "run", former, replace(splits, of_format_1=True).digest())
    run = qp.finetune(**settings, out=out)
    assert run.started_with()["settings"].items() >= former.items()
    assert any(name.startswith(part) for name in load_file(run.model / "model.safetensors"))
    assert json.loads((run.model / "model.json").read_text())["format_version"] == 1
    assert qp.finetune_config(**settings).head.lr == 5e-3
