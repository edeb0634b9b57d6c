"""Which step and threshold a run keeps, and the comparison of starts."""

import json
from pathlib import Path

import numpy as np
import pytest
from annotated_scenes import write_classes

import queuepretrain as qp
from queuepretrain.errors import TrainingInterrupted
from queuepretrain.metrics.vision import LabelScorer
from queuepretrain.tasks.splits import read_annotated_splits
from queuepretrain.training.checkpoints import Checkpoints

STORED = Path(__file__).parents[1] / "stored_kinds_1"
QUICK = {"task": "classification", "train.accelerator": "cpu", "train.precision": "fp32", "train.steps": 3}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("keep", "accuracy"), [("best", 0.9), ("last", 0.7)])
def test_the_finished_model_is_the_best_steps_even_after_a_stop(trained, tmp_path, monkeypatch, keep, accuracy):
    settings = QUICK | {"init": trained, "data.train": write_classes(tmp_path / "set", 30), "out": tmp_path / "run"}
    settings |= {"train.validate_every": 1, "train.keep": keep}
    scores = iter([0.5, 0.9, 0.7])
    monkeypatch.setattr(LabelScorer, "compute", lambda _: {"accuracy": next(scores)})
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(Checkpoints, "on_train_batch_start", lambda own, t, *_: t.global_step and own._note(15, None))
        qp.finetune(**settings)
    second = weights(tmp_path / "run/checkpoints/best")
    run = qp.finetune(**settings)
    assert (run.metrics, weights(run.model) == second) == ({"accuracy": accuracy}, keep == "best")


def test_a_detector_predicts_at_the_threshold_that_validation_chose(finetuned):
    run, val = finetuned("detection")
    model, images = qp.load(run), sorted((val.parent / "images").iterdir())
    assert model.min_score == run.metrics["min_score"] != qp.load(STORED / "detection/model").min_score == 0.4
    kept = [[one for one in found["objects"] if one["score"] >= model.min_score] for found in model.predict(images, 0)]
    assert [found["objects"] for found in qp.predict(run, images)] == kept
    scores, objects = qp.evaluate(run, val), len(json.loads(val.read_text())["annotations"])
    assert scores["precision"] * sum(map(len, kept)) == pytest.approx(scores["recall"] * objects)
    with pytest.raises(qp.UserError, match="from 0 to 1"):
        model.predict(images, 40)


def test_starts_are_compared_on_images_that_none_was_trained_on(trained, tmp_path, cli):
    data = write_classes(tmp_path / "set", 30)
    earlier = qp.finetune(**QUICK, init=trained, data={"train": data, "holdout": 0}, out=tmp_path / "earlier")
    settings = QUICK | {"data.train": data, "data.holdout": 0.3, "out": tmp_path / "all"}
    words = ["finetune", f"init=random,{earlier.path}", *(f"{key}={value}" for key, value in settings.items())]
    code, _, err = cli(*words)
    assert (code, "no start was trained on: set data.val" in err) == (2, True)
    write_classes(data, 60)
    assert cli(*words, f"init={earlier.path},runs/absent")[0] == 2 and not (tmp_path / "all").exists()

    result = qp.compare_inits(init=["random", earlier], seeds=2, **settings)
    random, tuned = result["starts"]
    runs = [qp.Run(Path(run)) for start in (random, tuned) for run in start["runs"]]
    held = [read_annotated_splits(qp.finetune_config(run.path / "config.yaml")).val.images for run in runs]
    assert held == [held[0]] * 4 and min(int(Path(image).stem) for image in held[0]) >= 30
    assert len({(run.model / "model.safetensors").stat().st_size for run in runs}) == 1  # one architecture
    means = np.reshape([run.metrics["accuracy"] for run in runs], (2, 2)).mean(1)
    assert [random["scores"]["accuracy"], tuned["difference"]["value"]] == pytest.approx(
        [means[0], means[1] - means[0]]
    )
    code, out, _ = cli(*words, "--seeds", 2)
    assert (code, f"On {len(held[0])} validation images" in out, tuned["difference"]["verdict"] in out) == (
        0,
        True,
        True,
    )
    with pytest.raises(qp.UserError, match="compare_inits"):
        qp.finetune(init=["random", earlier], **settings)
