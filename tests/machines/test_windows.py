"""Windows, played by its path rules and its errors."""

import errno
import ntpath
import os
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

import queuepretrain as qp
from queuepretrain.data import refs
from queuepretrain.data.layout import image_paths, parts
from queuepretrain.generated.scenes import moving_frames, random_scenes, write_clip


@pytest.fixture
def windows_paths(monkeypatch):
    path = SimpleNamespace(**vars(ntpath) | {"abspath": lambda name: ntpath.normpath(ntpath.join("C:\\work", name))})
    for module in (parts, image_paths):
        monkeypatch.setattr(module, "os", SimpleNamespace(**vars(os) | {"path": path, "sep": "\\"}))
    monkeypatch.setattr(parts, "Path", PureWindowsPath)


def test_a_folder_of_frames_has_its_fingerprint(tmp_path, monkeypatch):
    clip = str(write_clip(tmp_path / "clip", moving_frames(random_scenes(1, 0)[0], "left", 2)))
    (tmp_path / "locked.png").touch()
    on_linux = refs.fingerprint(clip)

    def open_as_windows(name, *rest, **options):
        if os.path.isdir(name) or "locked" in name:
            raise PermissionError(errno.EACCES, "Permission denied")
        return open(name, *rest, **options)

    monkeypatch.setattr(refs, "open", open_as_windows, raising=False)
    assert refs.fingerprint(clip) == on_linux
    with pytest.raises(PermissionError):
        refs.fingerprint(str(tmp_path / "locked.png"))


@pytest.mark.parametrize(("root", "step"), [("D:\\set", "\\"), ("s3://bucket/set", "/")])
def test_shards_in_train_and_val_folders_stay_apart(windows_paths, root, step):
    train, val = (step.join([root, part, "0.tar"]) for part in ("train", "val"))
    assert parts.split_by_place([train, val], root) == {"train": [train], "val": [val]}


def test_a_table_may_name_images_on_any_drive(windows_paths, monkeypatch):
    monkeypatch.setattr(image_paths, "_exists", lambda _: True)
    monkeypatch.setattr(image_paths, "image_root_of", lambda *_: "C:\\set")
    paths = image_paths.resolve_images(["D:\\photos\\a.jpg", "E:/b.jpg", "img/c.jpg"], Path("t.csv"), None)
    assert paths == ["D:\\photos\\a.jpg", "E:\\b.jpg", "C:\\set\\img\\c.jpg"]
    assert parts.mixed_parts(paths) is None


def test_several_devices_are_refused_before_anything_starts(small, tmp_path, monkeypatch):
    monkeypatch.setattr("queuepretrain.runs.start.sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    with pytest.raises(qp.UserError, match="Windows trains on one device"):
        qp.pretrain("micro", **small | {"train.devices": 2}, out=tmp_path)
    assert not (tmp_path / "run.json").exists()
