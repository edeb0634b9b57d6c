"""What users stored with a release must open in every later one. Never regenerate a folder that a release wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from serving import Server, wait_until

import queuepretrain as qp

STORED = sorted(Path(__file__).parents[1].glob("format_*"))


def assert_stored_vectors(model, stored, tolerance):
    vectors, expected = qp.embed(model, stored / "pairs.csv"), np.load(stored / "vectors.npz")
    for side in ("image", "text"):
        np.testing.assert_allclose(vectors[side], expected[side], atol=tolerance)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_model_gives_its_vectors(stored):
    assert_stored_vectors(stored / "model", stored, 1e-4)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_checkpoint_trains_on_to_the_stored_model(stored, tmp_path):
    settings = {"data.train": stored / "pairs.csv", "text.model": str(stored / "text"), "out": tmp_path}
    qp.pretrain(stored / "settings.yaml", **settings)
    shutil.rmtree(tmp_path / "model")
    shutil.copy(stored / "step_2.ckpt", tmp_path / "checkpoints/last.ckpt")
    run = qp.pretrain(stored / "settings.yaml", **settings)
    assert_stored_vectors(run, stored, 0.01)  # CPUs differ in the optimiser's rounding


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_server_folder_serves_its_model_and_runs_its_queue(stored, small, tmp_path):
    expected = json.loads((shutil.copytree(stored / "server", tmp_path / "state") / "answers.json").read_text())
    with Server(tmp_path, small) as server:
        waiting, finished = (job["id"] for job in server.api.get("/jobs").json())
        vectors = server.api.post(f"/jobs/{finished}/embed", data={"texts": "a red circle"}).json()["text"]
        np.testing.assert_allclose(vectors, expected["text"], atol=1e-4)
        reply = server.api.post(
            f"/jobs/{finished}/predict", files={"images": (stored / "pairs/00000.png").read_bytes()}
        )
        assert [result["caption"] for result in reply.json()] == expected["captions"]
        wait_until(lambda: server.job(waiting)["state"] not in ("queued", "running"))
        assert server.job(waiting)["state"] == "finished"
