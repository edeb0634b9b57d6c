import random

import numpy as np
import pytest
import torch
from PIL import Image

import queuepretrain as qp
from queuepretrain.data.clips import load_frames
from queuepretrain.errors import ImageError
from queuepretrain.generated.scenes import moving_frames, random_scenes, write_clip

SUFFIXES = [".mp4", ".webm", ".gif", ""]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("length", "expected"), [(24, [3, 9, 15, 21]), (2, [0, 0, 1, 1])])
def test_frames_are_evenly_spaced_and_in_order(tmp_path, suffix, length, expected):
    clip = write_clip(tmp_path / f"clip{suffix}", [Image.new("RGB", (32, 32), (10 * n,) * 3) for n in range(length)])
    assert np.round(load_frames(clip, (8, 8), 4).reshape(4, -1).mean(1) / 10).tolist() == expected


def test_a_broken_video_or_a_playlist_is_an_image_error(tmp_path):
    real = write_clip(tmp_path / "real.mp4", [Image.new("RGB", (32, 32))] * 3)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    (tmp_path / "cut.mp4").write_bytes(real.read_bytes()[:300])
    (tmp_path / "empty").mkdir()
    for name in ("list.mp4", "cut.mp4", "gone.mp4", "empty"):
        with pytest.raises(ImageError, match=name):
            load_frames(tmp_path / name, (8, 8), 2)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """A band that brightens or darkens: the same frames in either order."""
    folder, chance, rows = tmp_path_factory.mktemp("clips"), random.Random(0), ["video,caption,label"]
    for number, scene in enumerate(random_scenes(64, 0, (32, 32), most_things=1)):
        frames, way = moving_frames(scene, "left", 4), chance.choice(["top", "bottom"])
        for step, frame in enumerate(frames):
            frame.paste((80 * step,) * 3, (0, 0, 32, 16))
        name = f"{number}{SUFFIXES[number % 4]}"
        write_clip(folder / name, frames if way == "top" else frames[::-1])
        rows.append(f"{name},on {scene.background} at the {way},{way}")
    (folder / "t.csv").write_text("\n".join(rows))
    return folder, [folder / row.split(",")[0] for row in rows[1:]], [row.split(",")[2] for row in rows[1:]]


def test_captions_and_embeddings_see_the_order_of_frames(small, clips, tmp_path):
    folder, paths, ways = clips
    settings = small | {"data.train": folder / "t.csv", "data.val": None, "data.holdout": 0, "train.lr": 3e-3}
    run = qp.pretrain("coca_micro", **settings | {"train.steps": 150, "caption.lr": 5e-3}, out=tmp_path / "coca")
    assert np.mean([r["caption"].endswith(way) for r, way in zip(qp.predict(run, paths), ways, strict=True)]) > 0.9
    dual = qp.pretrain("micro", **settings | {"train.steps": 80, "data.workers": 1}, out=tmp_path / "dual")
    assert qp.evaluate(dual, folder / "t.csv")["image_to_text_R@1"] > 80


@pytest.mark.parametrize("pooler", ["encoder", "attention"])
def test_a_classifier_of_clips(trained, clips, tmp_path, pooler):
    folder, paths, ways = clips
    loop = {"steps": 60, "lr": 2e-3, "batch_size": 16}
    data, head = {"train": folder / "t.csv"}, {"pooler": pooler, "lr": 1e-2}
    run = qp.finetune(task="classification", init=trained, data=data, head=head, train=loop, out=tmp_path / "run")
    assert np.mean([r["label"] == way for r, way in zip(qp.predict(run, paths), ways, strict=True)]) > 0.9


def test_a_model_of_stills_pools_a_clips_frames(trained, clips, scenes):
    model, frames, still = qp.load(trained), clips[1][3], scenes / "val/00000.png"
    pixels = torch.from_numpy(load_frames(frames, (32, 32), 4)).view(4, 3, 32, 32)
    expected = model.image_tower.projection(model.image_tower.pooled(pixels).mean(0))
    vectors = model.encode_images([still, frames, still])
    torch.testing.assert_close(vectors[1], expected)
    torch.testing.assert_close(vectors[0], vectors[2])
