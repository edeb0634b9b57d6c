"""What users stored with a release must open in every later one. Never regenerate a folder that a release wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import queuepretrain as qp

STORED = sorted(Path(__file__).parent.glob("format_*"))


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
