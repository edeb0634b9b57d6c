import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

import queuepretrain as qp
from queuepretrain.config.loader import to_yaml
from queuepretrain.data.splits import read_splits
from queuepretrain.runs.sweep import cell, grid
from queuepretrain.runs.sweep.outcome import Outcome, Setting, recommend
from queuepretrain.runs.sweep.report import write_report

FIRST_COLUMNS = ["batch_size", "method", "queue_size", "seed", "status", "mean_recall", "pairs_per_second"]
RECALLS = [f"{way}_R@{k}" for way in ("image_to_text", "text_to_image") for k in (1, 5, 10)]


def table(out):
    with (out / "sweep.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def trained_cells(monkeypatch):
    """Stands in for training. It keeps each cell's settings, as its child would read and complete them."""
    configs = {}

    def finish(command):
        config = qp.pretrain_config(command[-1], resolve=True)
        configs[config.out.name] = config
        (config.out / "model").mkdir()
        (config.out / "metrics.jsonl").write_text(json.dumps({"step": 1, "val/mean_recall": config.loss.temperature}))
        return 0

    monkeypatch.setattr(cell, "run_child", finish)
    return configs


def test_a_stopped_sweep_checkpoints_its_child_and_resumes(small, tmp_path, cli):
    settings = small | {"train.steps": 40, "train.log_every": 1}
    (tmp_path / "c.yaml").write_text(to_yaml(qp.pretrain_config("micro", **settings)))
    words = ["sweep", tmp_path / "c.yaml", "--json", "--seeds", "1", "--batch-sizes", "8", "--sizes", "32"]
    words += ["--vary", "loss.temperature=0.2", f"out={tmp_path}"]
    run = qp.Run(tmp_path / "batch8-corrected32-loss.temperature=0.2-seed0")
    with subprocess.Popen([sys.executable, "-m", "queuepretrain", *words]) as process:
        while not run.history() and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 143
    assert (run.has_progress, run.is_finished) == (True, False)

    result = json.loads(cli(*words)[1])  # a child still alive would hold the folder's lock
    (row,) = table(tmp_path)
    assert list(row) == [*FIRST_COLUMNS, "peak_memory_mb", "loss.temperature", *RECALLS, "run"]
    assert [float(row[name]) for name in RECALLS] == [run.metrics[name] for name in RECALLS]
    assert result["recommended"] == {"queue_size": 32, "batch_size": 8, "method": "corrected", "loss.temperature": 0.2}
    assert run.history()[-1]["step"] == 80
    assert not run.checkpoints.exists()
    written = (run.model / "model.safetensors").stat().st_mtime_ns
    assert json.loads(cli(*words)[1]) == result
    assert (run.model / "model.safetensors").stat().st_mtime_ns == written
    assert cli(*words, "train.lr=0.5")[0] == 2


def test_ctrl_c_waits_for_the_child_and_does_not_count_as_its_second(tmp_path):
    child = f"""if True:
        import os, signal, pathlib
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        os.kill({os.getpid()}, signal.SIGINT)
        heard = signal.sigtimedwait([signal.SIGINT, signal.SIGTERM], 20)
        pathlib.Path({str(tmp_path / "heard")!r}).write_text(str(heard.si_signo))
    """
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as stop:
        cell.run_child([sys.executable, "-c", child])
    assert (stop.value.code, int((tmp_path / "heard").read_text())) == (130, signal.SIGTERM)
    assert signal.getsignal(signal.SIGINT) == before


def test_a_released_sweep_goes_on_with_its_own_held_out_images(tmp_path, monkeypatch, trained_cells):
    stored = Path(__file__).parents[1] / "stored_kinds_1"
    monkeypatch.chdir(stored)
    settings = json.loads(Path("contrastive/expected.json").read_text())["settings"]
    begun = qp.Run(shutil.copytree("contrastive/stopped", tmp_path / "batch4-corrected8-seed0"))
    digest = begun.started_with()["data"]
    for _ in range(2):
        report = qp.sweep(sizes=[8, 0], seeds=1, **settings, out=tmp_path)
    assert list(trained_cells) == [begun.path.name, "batch4-noqueue-seed0"]
    assert {read_splits(config).digest() for config in trained_cells.values()} == {digest}
    assert report["recommended"]["queue_size"] == 0


def test_sizes_methods_and_batches_see_equal_pairs(small, tmp_path, trained_cells):
    qp.sweep("micro", [0, 32], ["plain", "momentum"], [8, 32], 1, **small, out=tmp_path)
    queues = ("noqueue", "plain32", "momentum32")
    assert list(trained_cells) == [f"batch{batch}-{queue}-seed0" for batch in (8, 32) for queue in queues]
    assert {config.train.steps * config.train.batch_size for config in trained_cells.values()} == {6 * 16}


def test_the_queue_is_swept_by_default_and_not_beside_vary(small, tmp_path, trained_cells):
    qp.sweep("micro", seeds=1, **small, out=tmp_path / "a")
    assert [row["queue_size"] for row in table(tmp_path / "a")] == ["0", "256", "1024", "4096"]
    report = qp.sweep("micro", vary=["loss.temperature=0.10, 1e-1, 0.3"], **small, out=tmp_path / "b")
    found = [(row["queue_size"], row["loss.temperature"], row["seed"]) for row in table(tmp_path / "b")]
    assert found == [("32", temperature, seed) for seed in "012" for temperature in ("0.1", "0.3")]
    assert report["recommended"]["loss.temperature"] == 0.3


def test_each_cell_derives_its_own_settings_from_its_own_data(small, scenes, tmp_path, trained_cells):
    sets = [scenes / "train.csv", scenes / "val.csv"]
    vary = {"data": {"train": sets}, "train.epochs": [2, 4]}
    qp.sweep("micro", seeds=1, vary=vary, **small, out=tmp_path)
    found = [(config.data.train, config.train.steps, config.queue.size) for config in trained_cells.values()]
    assert found == [(sets[0], 25, 32), (sets[0], 50, 32), (sets[1], 8, 8), (sets[1], 15, 8)]
    assert len({qp.Run(config.out).started_with()["data"] for config in trained_cells.values()}) == 2


def test_each_loss_gets_the_queue_that_suits_it(small, tmp_path, trained_cells):
    qp.sweep("micro", seeds=1, vary="loss.kind=infonce,sigmoid", **small, out=tmp_path)
    found = [(config.loss.kind, config.queue.size) for config in trained_cells.values()]
    assert found == [("infonce", 32), ("sigmoid", 0)]


def test_recalls_on_different_images_recommend_nothing(small, tmp_path, trained_cells):
    report = qp.sweep("micro", seeds=1, vary="data.holdout=0.1,0.3", **small | {"data.val": None}, out=tmp_path)
    assert (len(report["mean_recall"]), report["recommended"]) == (2, None)


def test_odd_values_get_folders_of_their_own_and_stay_text(small, tmp_path, trained_cells):
    values = ["a/{}", "a_{}", "A/{}", "../../{}", "=1+{}", "$x^$ {}", "a, {}", "é" * 300 + "{}", "e" + "é" * 300 + "{}"]
    word = "data.label_template=" + ",".join(f'"{value}"' for value in values)
    qp.sweep("micro", seeds=1, vary=[word], **small, out=tmp_path)
    assert [config.data.label_template for config in trained_cells.values()] == values
    assert len({path.name.lower() for path in tmp_path.iterdir() if path.is_dir()}) == len(values)
    assert [row["data.label_template"] for row in table(tmp_path)] == [v.replace("=", "'=") for v in values]


def test_an_option_may_be_a_list():
    assert grid.read_vary("image.options.depths=[1, 2],[3,4]") == {"image.options.depths": [["1", "2"], ["3", "4"]]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary loss.temperature=0.1,5", "loss.temperature=5: Input should be less"),
        ("--vary loss.temprature=0.1", "did you mean loss.temperature?"),
        ("--vary loss.temperature", "write KEY=A,B"),
        ("--vary loss.temperature=0.1,", "an empty value"),
        ("--vary train.lr=1 --vary train.lr=2", "twice"),
        ("--vary queue.size=1 --sizes 2", "not both"),
        ("--vary out=a,b", "cannot vary out"),
        ("--vary data.train=SCENES/train.csv,absent.csv", "absent.csv does not exist"),
        ("--batch-sizes 8 1", "at least 2"),
        ("--seeds 99999", "at most 10,000 runs"),
    ],
)
def test_a_mistake_in_any_cell_stops_the_sweep_before_it_writes(cli, scenes, tmp_path, words, message):
    words = words.replace("SCENES", str(scenes)).split()
    code, _, err = cli("sweep", "micro", *words, f"data.train={scenes / 'train.csv'}", f"out={tmp_path}")
    assert (code, os.listdir(tmp_path)) == (2, [])
    assert message in err


def test_the_smallest_queue_within_the_noise_is_recommended():
    recalls = {(0, 32, "none"): [40, 41], (256, 32, "corrected"): [45, 46], (4096, 32, "corrected"): [45, 47]}
    assert recommend({Setting(*key): runs for key, runs in recalls.items()}) == Setting(256, 32, "corrected")


def test_a_diverged_setting_is_reported_and_never_recommended(tmp_path):
    good, bad = Setting(0, 8, "none"), Setting(64, 8, "plain")
    runs = [(bad, None), (bad, {"mean_recall": 50.0}), (good, {"mean_recall": 5.0, "text_to_image_R@1": 2.0})]
    report = write_report(tmp_path, [Outcome(setting, 0, "run", scores, 9.0, 9.0) for setting, scores in runs])
    assert report["recommended"]["queue_size"] == 0
    assert report["mean_recall"]["queue 64, batch 8, plain"] == "diverged"
    assert [row["text_to_image_R@1"] for row in table(tmp_path)] == ["", "", "2.0"]
    assert Image.open(report["plot"]).width > 1000
