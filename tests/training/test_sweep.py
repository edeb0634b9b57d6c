import csv
import json

import queuepretrain as qp
from queuepretrain.config.loader import to_yaml
from queuepretrain.runs.sweep_report import recommend, write_report


def test_a_sweep_sees_equal_pairs_and_resumes(small, tmp_path, cli):
    (tmp_path / "c.yaml").write_text(to_yaml(qp.pretrain_config("micro", **small)))
    words = (
        "sweep",
        tmp_path / "c.yaml",
        "--json",
        "--seeds",
        1,
        "--batch-sizes",
        8,
        "--sizes",
        0,
        32,
        f"out={tmp_path}",
    )
    result = json.loads(cli(*words)[1])
    rows = list(csv.DictReader((tmp_path / "sweep.csv").open()))
    run = qp.Run(tmp_path / "batch8-corrected32-seed0")
    assert [row["queue_size"] for row in rows] == ["0", "32"]
    assert float(rows[1]["mean_recall"]) == run.metrics["mean_recall"]
    assert run.history()[-1]["step"] == 12
    written = (run.model / "model.safetensors").stat().st_mtime_ns
    assert json.loads(cli(*words)[1]) == result
    assert (run.model / "model.safetensors").stat().st_mtime_ns == written
    assert cli(*words, "train.lr=0.5")[0] == 2


def test_the_smallest_queue_within_the_noise_is_recommended():
    recalls = {(0, 32, "none"): [40, 41], (256, 32, "corrected"): [45, 46], (4096, 32, "corrected"): [45, 47]}
    assert recommend(recalls) == (256, 32, "corrected")


def test_a_diverged_setting_is_reported_and_never_recommended(tmp_path):
    good = {"batch_size": 8, "method": "none", "queue_size": 0, "seed": 0, "status": "finished"}
    good |= {"mean_recall": 5.0, "pairs_per_second": 9.0, "peak_memory_mb": 9.0}
    bad = good | {"method": "plain", "queue_size": 64, "status": "diverged", "mean_recall": None}
    report = write_report(tmp_path, [good, bad, bad | {"seed": 1, "status": "finished", "mean_recall": 50.0}])
    assert report["recommended"]["queue_size"] == 0
    assert report["mean_recall"]["queue 64, batch 8, plain"] == "diverged"
