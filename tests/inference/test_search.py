import datetime
import json
import math
import shutil
import sys

import numpy as np
import pytest
from pair_sets import as_csv, items, png, put, put_parquet
from PIL import Image
from pyarrow import parquet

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


@pytest.mark.parametrize("name", ["v.npz", "v.parquet"])
def test_another_models_embeddings_are_refused_though_the_images_have_moved(trained, coca, scenes, tmp_path, name):
    qp.embed(coca, shutil.copytree(scenes / "val", tmp_path / "photos"), tmp_path / name)
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(qp.UserError, match="another model"):
        qp.search(trained, tmp_path / name, text="red")
    assert len(qp.search(shutil.copytree(coca.model, tmp_path / "moved"), tmp_path / name, text="red")) == 10


def test_a_file_with_no_record_is_checked_by_its_images(trained, coca, scenes, tmp_path):
    np.savez(tmp_path / "v.npz", **qp.embed(coca, scenes / "val"))
    assert qp.search(coca, tmp_path / "v.npz", text="red")
    with pytest.raises(qp.UserError, match="another model"):
        qp.search(trained, tmp_path / "v.npz", text="red")


def test_parquet_keeps_the_tables_columns_and_is_searched(trained, scenes, tmp_path):
    files = sorted((scenes / "val").iterdir())[:3]
    rows = [(file, f"caption {n}", f"00{n}", "shelf") for n, file in enumerate(files)]
    table = put(tmp_path / "t.csv", as_csv([("image", "text", "sku", "path"), *rows]))
    arrays = qp.embed(trained, table, tmp_path / "v.parquet")
    written = parquet.read_table(tmp_path / "v.parquet").to_pydict()
    for name in ("image", "text", "path"):
        np.testing.assert_array_equal(written.pop(name), arrays[name])
    assert written == {"caption": [row[1] for row in rows], "sku": ["000", "001", "002"], "path_column": ["shelf"] * 3}
    for data in (table, tmp_path / "v.parquet"):
        index = qp.open_index(trained, data)
        assert index.columns["sku"][index.search(image=files[2])[0]["row"]] == "002"


def test_stored_images_are_searched_and_their_file_is_never_overwritten(trained, tmp_path):
    data = put_parquet(tmp_path / "set.parquet", items([0, 120, 250]))
    for source in (data, [png(0), png(120), png(250)]):
        assert qp.search(trained, source, image=png(120), sheet=tmp_path / "sheet.png")[0]["row"] == 1
    with pytest.raises(qp.UserError, match="choose another name"):
        qp.embed(trained, data, data)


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


def test_faiss_is_never_loaded_on_macos_or_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(nearest, "MAX_EXACT_NUMBERS", 0)
    monkeypatch.setattr(nearest, "USES_FAISS", False)
    monkeypatch.setitem(sys.modules, "faiss", None)
    nearest.write_vectors(tmp_path, np.eye(4, dtype=np.float32))
    (tmp_path / nearest.CODES).touch()  # from an earlier release
    assert nearest.NearestVectors(tmp_path).find(np.eye(4, dtype=np.float32)[2], 1)[0].tolist() == [2]


def test_matches_show_their_captions_and_columns(trained, scenes, tmp_path, cli):
    files = sorted((scenes / "val").iterdir())[:3]
    rows = [(file, f"shoe {n}\r\nnew\x1b[2J\u202e", f"00{n}", "", "high") for n, file in enumerate(files)]
    table = put(tmp_path / "t.csv", as_csv([("image", "title", "sku", "note", "score"), *rows]))
    qp.embed(trained, table, tmp_path / "v.parquet")
    for data in (table, table, tmp_path / "v.parquet"):  # the second time from the cache
        words = ["search", trained.path, data, "--image", files[2], "--top", 1]
        (match,) = json.loads(cli(*words, "--json")[1])
        assert match["caption"].split() == rows[2][1].split()
        assert match["columns"] == {"sku": "002", "note": "", "score": "high"}
        lines = [line.strip() for line in cli(*words, "--sheet", tmp_path / "s.png")[1].splitlines()]
        assert lines == [f"1.000  {files[2]}", "shoe 2 new\\x1b[2J\\u202e", "sku: 002; score: high"]
    (plain,) = qp.search(trained, files, image=files[2], top=1, sheet=tmp_path / "plain.png")
    assert set(plain) == {"image", "score", "row"}
    below_the_score = np.array(Image.open(tmp_path / "s.png"))[Image.open(tmp_path / "plain.png").height :]
    assert below_the_score.min() < 100


def test_any_cell_is_fit_for_json(trained):
    cells = {"day": datetime.date(2020, 1, 2), "price": math.nan, "sizes": np.arange(2), "more": {"raw": b"\xff"}}
    (match,) = qp.search(trained, [{"image": png(0), **cells, "caption": "a"}], text="a")
    expected = {"day": "2020-01-02", "price": None, "sizes": [0, 1], "more": {"raw": "(1 bytes)"}}
    assert json.loads(json.dumps(match, allow_nan=False))["columns"] == expected


def test_a_files_name_cannot_steer_the_terminal(trained, tmp_path, cli):
    put(tmp_path / "good\x1b[2J.png", png(0))
    put(tmp_path / "bad\x1b[2J.png", "no picture")
    for words in (["search", "--text", "a"], ["predict", "--labels", "a", "b"]):
        _, out, err = cli(words[0], trained.path, tmp_path, *words[1:])
        assert "\x1b" not in out + err and "bad\\x1b[2J.png" in err
