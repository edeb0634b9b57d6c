"""Each kind of model and stopped run that a release wrote. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import queuepretrain as qp

KINDS = [path.parent for path in sorted(Path(__file__).parents[1].glob("stored_kinds_*/*/expected.json"))]
STOPPED = [kind for kind in KINDS if (kind / "stopped").exists()]
IMAGE = "pairs/00000.png"


def assert_same(found, expected, tolerance):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key], tolerance)
    elif isinstance(expected, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, str):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def answers_of(folder, expected):
    model = qp.load(folder)
    if model.task != "retrieval":
        return model.predict(IMAGE, min_score=0, question="on" if model.task == "vqa" else None)[0]
    answers = {"image": model.encode_images(IMAGE), "text": model.encode_texts("a red circle")}
    return answers | ({"caption": model.caption(IMAGE)} if "caption" in expected else {})


@pytest.mark.parametrize("kind", KINDS, ids=lambda path: path.name)
def test_a_stored_model_gives_its_answers(kind, monkeypatch):
    monkeypatch.chdir(kind.parent)
    expected = json.loads((kind / "expected.json").read_text())["answers"]
    assert_same(answers_of(kind / "model", expected), expected, 1e-4)


@pytest.mark.parametrize("kind", STOPPED, ids=lambda path: path.name)
def test_a_stopped_run_resumes_on_its_own_split_to_the_stored_model(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(kind.parent)
    expected = json.loads((kind / "expected.json").read_text())
    verb = qp.finetune if "task" in expected["settings"] else qp.pretrain
    run = verb(**expected["settings"], out=shutil.copytree(kind / "stopped", tmp_path / "run"))
    assert_same(answers_of(run, expected["answers"]), expected["answers"], 1e-3)
    assert {name: run.metrics[name] for name in expected["metrics"]} == pytest.approx(expected["metrics"], abs=1e-3)
