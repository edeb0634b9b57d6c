"""What a job's score is compared with, where its start does not give the same kind of answer."""

import json

import pytest

import queuepretrain as qp
from queuepretrain.server.worker.evaluation import write_evaluation


@pytest.fixture
def evaluated(tmp_path_factory, monkeypatch):
    def evaluate(run, **changes):
        monkeypatch.chdir(folder := tmp_path_factory.mktemp("job"))
        (folder / "run").symlink_to(run.path)
        began = run.started_with()["settings"]
        settings = {key: began[key] for key in ("task", "init", "data.train", "data.val") if began.get(key)} | changes
        verb = "finetune" if "task" in settings else "pretrain"
        write_evaluation({"verb": verb, "settings": settings, "start": "#1 scenes"}, "cpu")
        assert "<h1>Evaluation</h1>" in (folder / "evaluation/report.html").read_text()
        scores = json.loads((folder / "evaluation/scores.json").read_text())
        assert scores["after"] == pytest.approx(run.metrics[scores["metric"]], abs=1e-4)
        return scores["before"], scores["baseline"]

    return evaluate


def test_new_towers_are_compared_with_chance(evaluated, trained):
    # One right answer among about 60, within the first 1, 5 and 10.
    assert evaluated(trained) == (pytest.approx(100 * 16 / 3 / 60, rel=0.2), "guessing at random")


def test_a_classifier_is_compared_with_zero_shot_or_the_commonest_class(evaluated, trained, finetuned):
    run, val = finetuned("classification")
    zero_shot = qp.evaluate(trained, val)["accuracy"]
    assert evaluated(run) == (pytest.approx(zero_shot), "#1 scenes, given only the class names")
    commonest = max((val.parent / "train").iterdir(), key=lambda folder: len(list(folder.iterdir()))).name
    assert evaluated(run, init="random")[0] == len(list((val / commonest).iterdir())) / 20
