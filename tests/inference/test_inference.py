import json
import shutil

import numpy as np
import pytest
import torch
from pair_sets import CLASSES, as_csv, class_folders, items, png, put, put_tar
from PIL import Image

import queuepretrain as qp
from queuepretrain.generated.scenes import COLOURS, random_scenes


def test_a_moved_model_needs_no_source_and_repeats_itself(small, scenes, tmp_path):
    shutil.copytree(scenes / "text", tmp_path / "text")
    run = qp.pretrain("micro", **small | {"text.model": str(tmp_path / "text")}, out=tmp_path / "run")
    before = qp.embed(run, scenes / "val.csv")
    shutil.move(run.model, tmp_path / "moved")
    shutil.rmtree(tmp_path / "text")
    shutil.rmtree(run.path)
    np.testing.assert_equal(qp.embed(tmp_path / "moved", scenes / "val.csv"), before)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "moved").iterdir())


def test_a_loaded_model_outlives_its_folder(trained, tmp_path):
    model = qp.load(shutil.copytree(trained.model, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    torch.testing.assert_close(model.encode_texts("red"), qp.load(trained).encode_texts("red"))


def test_a_vector_does_not_depend_on_its_batch(trained, scenes):
    model, path = qp.load(trained), scenes / "val/00000.png"
    texts = ["a red circle", "a blue square at the top left and " * 4, "", "a red circle"]
    torch.testing.assert_close(model.encode_texts(texts), torch.cat([model.encode_texts(text) for text in texts]))
    torch.testing.assert_close(model.encode_images([path, Image.open(path)]), model.encode_images(path).expand(2, -1))
    assert model.encode_images([]).shape == model.encode_texts([]).shape == (0, 16)


def test_embed_keeps_every_row_in_its_place(trained, scenes, tmp_path, cli):
    first, second = scenes / "val/00000.png", scenes / "val/00001.png"
    (tmp_path / "t.csv").write_text(f"image,caption\n{second},b\ngone.png,a\n{first},\n{second},a\n")
    words = ("embed", trained.path, tmp_path / "t.csv", "--out", tmp_path / "x.npz")
    code, _, err = cli(*words)
    assert (code, "gone.png" in err, (tmp_path / "x.npz").exists()) == (2, True, False)
    assert cli(*words, "--keep-going")[0] == 0
    saved, model = np.load(tmp_path / "x.npz"), qp.load(trained)
    assert np.isnan(saved["image"][1]).all()
    np.testing.assert_allclose(saved["image"][[0, 2, 3]], model.encode_images([second, first, second]), atol=1e-5)
    np.testing.assert_allclose(saved["text"], model.encode_texts(["b", "a", "", "a"]), atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(saved["text"], axis=1), 1, atol=1e-5)


def test_embed_takes_one_side_alone_and_spares_other_files(trained, scenes, tmp_path):
    assert set(qp.embed(trained, scenes / "val", tmp_path / "v.npz")) == {"image", "path"}
    assert set(np.load(tmp_path / "v.npz")) == {"image", "path"}
    (tmp_path / "t.csv").write_text("text\nred\nblue\n")
    assert {name: len(array) for name, array in qp.embed(trained, tmp_path / "t.csv").items()} == {"text": 2}
    with pytest.raises(qp.UserError, match="choose another name"):
        qp.embed(trained, tmp_path / "t.csv", out=tmp_path / "t.csv")


def test_zero_shot_on_class_folders_agrees_with_predict(trained, tmp_path, cli):
    for index, scene in enumerate(random_scenes(80, 5, (32, 32), most_things=1)):
        (tmp_path / scene.things[0].colour).mkdir(exist_ok=True)
        scene.image().save(tmp_path / scene.things[0].colour / f"{index}.png")
    prompts = [f"a {{}} square at the top left on {ground}" for ground in ("white", "grey", "black")]
    scores = json.loads(cli("evaluate", trained.path, tmp_path, "--json", "--templates", *prompts)[1])
    answers = json.loads(
        cli("predict", trained.path, tmp_path, "--json", "--labels", *COLOURS, "--templates", *prompts)[1]
    )
    right = [f"/{answer['label']}/" in answer["image"] for answer in answers]
    assert scores["accuracy"] == pytest.approx(np.mean(right))
    assert scores["accuracy"] > 0.3  # chance is 1 in 8
    assert sum(answers[0]["scores"].values()) == pytest.approx(1)
    assert set(qp.evaluate(trained, tmp_path)["per_class"]) == set(COLOURS)


def test_loading_mistakes_are_explained(trained, tmp_path, cli):
    assert cli("evaluate", tmp_path, "x.csv")[::2] == (2, f"error: cannot load {tmp_path}: no model there\n")
    shutil.copytree(trained.model, tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_text("junk")
    with pytest.raises(qp.UserError, match="damaged"):
        qp.load(tmp_path).encode_texts("a")
    (tmp_path / "model/model.json").write_text('{"format_version": 99}')
    with pytest.raises(qp.UserError, match="upgrade"):
        qp.load(tmp_path)


def test_the_demo_beats_chance_and_draws_its_picture(tmp_path):
    result = qp.demo(tmp_path, steps=60)
    assert result["text_to_image_R@1"] > 10 * result["chance_R@1"]
    assert Image.open(result["picture"]).width > 500


def test_an_empty_row_keeps_its_vector(trained, tmp_path):
    texts = qp.load(trained).encode_texts(["red", "", "blue"])
    np.testing.assert_allclose(qp.embed(trained, put(tmp_path / "t.csv", "caption\nred\n\nblue\n\n"))["text"], texts)
    put(tmp_path / "a.png", png(9))
    arrays = qp.embed(trained, put(tmp_path / "t.csv", "image,caption\na.png,red\n,\na.png,blue\n"))
    assert np.isnan(arrays["image"][:, 0]).tolist() == [False, True, False]


def test_images_may_be_bytes_or_arrays(trained, scenes):
    model, file = qp.load(trained), scenes / "val/00001.png"
    pixels, expected = np.array(Image.open(file).convert("RGB")), model.encode_images(file)
    forms = [file.read_bytes(), pixels, pixels / 255, torch.from_numpy(pixels).permute(2, 0, 1)]
    for images, count in (*((form, 1) for form in forms), (forms, 4), (np.stack([pixels] * 2), 2)):
        torch.testing.assert_close(model.encode_images(images), expected.expand(count, -1), atol=1e-5, rtol=0)
    for wrong, message in (
        (pixels - 128.0, "not normalised"),
        (np.zeros((8, 8, 8)), "shape"),
        (b"no", "not a readable"),
    ):
        with pytest.raises(qp.UserError, match=message):
            model.encode_images(wrong)


def test_zero_shot_scores_a_sets_validation_part_by_its_class_names(trained, tmp_path):
    parts = {"Training": items(range(18)), "Testing": items(range(20, 26))}
    members = {f"{n}.png": png(n) for n in range(6)} | {f"{n}.cls": str(n % 3) for n in range(6)}
    put_tar(tmp_path / "shards/test/0.tar", members)
    put(tmp_path / "shards/classnames.txt", "\n".join(CLASSES))
    for caption in class_folders(tmp_path / "folders", parts).rglob("*.txt"):
        caption.unlink()
    for data in ("folders", "shards"):
        scores = qp.evaluate(trained, tmp_path / data)
        assert (scores["images"], set(scores["per_class"])) == (6, set(CLASSES))
    rows = [(f"folders/Testing/apple/im_0{n}.png", label) for n, label in ((22, "Cat"), (25, "cat"), (22, "dog"))]
    assert len(qp.evaluate(trained, put(tmp_path / "l.csv", as_csv([("image", "label"), *rows])))["per_class"]) == 2
