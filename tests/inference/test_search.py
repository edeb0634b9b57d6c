import json
import shutil

import numpy as np
import pytest
from PIL import Image

import queuepretrain as qp
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.search import nearest


def test_a_folder_a_table_and_saved_embeddings_agree_with_the_model(trained, scenes, cli, tmp_path):
    model, files = qp.load(trained), sorted((scenes / "val").iterdir())
    best = (model.encode_images(files) @ model.encode_texts("a red circle on white")[0]).topk(3)
    qp.embed(trained, scenes / "val.csv", tmp_path / "v.npz")
    for data in (scenes / "val", scenes / "val.csv", tmp_path / "v.npz"):
        words = ["--text", "a red circle on white", "--top", 3, "--sheet", tmp_path / "sheet.png", "--json"]
        matches = json.loads(cli("search", trained.path, data, *words)[1])
        assert [match["image"] for match in matches] == [str(files[row]) for row in best.indices]
        assert [match["score"] for match in matches] == pytest.approx(best.values.tolist(), abs=1e-5)
        assert qp.search(trained, data, image=files[7], top=999)[0]["image"] == str(files[7])
    assert Image.open(tmp_path / "sheet.png").getextrema()[0][0] < 100
    assert cli("search", trained.path, scenes / "val", "--text", "red", "--sheet", files[0])[0] == 2


def test_only_changed_files_are_embedded_again(trained, coca, scenes, tmp_path, monkeypatch):
    photos, model = shutil.copytree(scenes / "val", tmp_path / "photos"), shutil.copytree(trained.model, tmp_path / "m")
    counts, encode = [], Embedder.encode_images
    monkeypatch.setattr(Embedder, "encode_images", lambda s, i, *a: counts.append(len(i)) or encode(s, i, *a))
    assert qp.search(model, photos, text="red") == qp.search(model, photos, text="red")
    shutil.copy(photos / "00001.png", photos / "00000.png")
    (photos / "00002.png").unlink()
    (photos / "broken.png").write_text("no picture")
    scores = {match["image"][-9:]: match["score"] for match in qp.search(model, photos, text="red", top=99)}
    assert (len(scores), scores["00000.png"]) == (59, pytest.approx(scores["00001.png"], abs=1e-5))
    shutil.copytree(coca.model, model, dirs_exist_ok=True)
    qp.search(model, photos, text="red")
    assert counts == [60, 2, 60]


def test_another_models_embeddings_are_refused(trained, coca, scenes, tmp_path):
    qp.embed(coca, scenes / "val", tmp_path / "v.npz")
    with pytest.raises(qp.UserError, match="another model"):
        qp.search(trained, tmp_path / "v.npz", text="red")


@pytest.mark.parametrize("dim", [32, 33])
def test_the_large_index_finds_the_exact_neighbours(tmp_path, monkeypatch, dim):
    monkeypatch.setattr(nearest, "MAX_EXACT_NUMBERS", 0)
    vectors = np.random.default_rng(0).standard_normal((20_020, dim)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest.write_vectors(tmp_path, vectors[20:])
    index = nearest.NearestVectors(tmp_path)
    assert index.codes is not None
    for query in vectors[:20]:
        assert index.find(query, 10)[0].tolist() == np.argsort(-vectors[20:] @ query)[:10].tolist()
