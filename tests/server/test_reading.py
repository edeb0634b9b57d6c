"""What the server finds in an upload before there is a job, and how long it says that training takes."""

import json
import shutil

import pytest
from annotated_scenes import draw, write_classes, write_masks, write_yolo
from click_logs import write_log
from serving import files_under, zipped

from queuepretrain.config.loader import read_settings
from queuepretrain.server.estimates.pace import operations_a_second
from queuepretrain.server.estimates.work import work_of
from queuepretrain.server.limits import Limits
from queuepretrain.server.routes.replies import Reading
from queuepretrain.server.worker import archives, inspection
from queuepretrain.server.worker.survey import survey


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Surveys `tmp_path/set`, sent as a zip."""
    (folder := tmp_path / "upload/.reading").mkdir(parents=True)
    monkeypatch.chdir(folder)

    def reading(**settings):
        if not (folder.parent / "set.zip").exists():
            (folder.parent / "set.zip").write_bytes(zipped(files_under(tmp_path / "set")))
        (folder / "asked.json").write_text(json.dumps({"settings": settings, "limits": Limits().model_dump()}))
        return Reading.model_validate(survey())

    return reading


def questions(folder, scenes):
    shutil.copytree(scenes / "val", folder / "val")
    rows = [f"val/{n:05}.png,is it odd?,{'yes' if n % 2 else 'no'}" for n in range(20)]
    (folder / "q.csv").write_text("\n".join(["image,question,answer", *rows]))


def tags(folder, scenes):
    shutil.copytree(scenes / "val", folder / "val")
    rows = [f"val/{n:05}.png,{['', 'wet;'][n % 2]}{['spot', 'mould', 'dent'][n % 3]}" for n in range(20)]
    (folder / "t.csv").write_text("\n".join(["image,labels", *rows]))


def clicks(folder, scenes):
    shutil.copytree(scenes / "train", folder / "train")
    log = write_log(scenes, folder / "log.csv", words=True)
    log.write_text(log.read_text().replace(f"{scenes}/", ""))


@pytest.mark.parametrize(
    ("write", "kinds", "shown"),
    [
        (lambda folder, _: write_classes(folder, 20), ["classification", "pairs", "images"], "text"),
        (lambda folder, _: write_yolo(folder), ["detection", "multilabel", "images"], "objects"),
        (lambda folder, _: write_masks(folder), ["segmentation", "images"], "segments"),
        (questions, ["vqa", "images"], "text"),
        (lambda folder, _: draw(folder, 9, 0), ["images"], "picture"),
        (tags, ["multilabel", "images"], "text"),
        (clicks, ["clicks"], "text"),
    ],
)
def test_each_kind_of_set_is_found(read, scenes, tmp_path, write, kinds, shown):
    write(tmp_path / "set", scenes)
    reading = read()
    assert [data.kind for data in reading.kinds] == kinds
    assert all(getattr(example, shown) for example in reading.kinds[0].examples)
    assert (len(reading.kinds[0].examples), reading.likeliest_refusal) == (8, None)


def test_the_refusal_that_is_shown_is_of_the_kind_that_was_meant(read, tmp_path):
    write_yolo(tmp_path / "set")
    (tmp_path / "set/labels/train/000.txt").write_text("7 0.5 0.5 0.2 0.2")
    reading = read()
    assert ([data.kind for data in reading.kinds], reading.likeliest_refusal) == (["images"], "detection")
    assert "000.txt" in reading.refusals["detection"]


def test_pictures_alone_are_decoded_too(read, tmp_path):
    draw(tmp_path / "set", 9, 0)
    (tmp_path / "set/004.png").write_bytes((tmp_path / "set/004.png").read_bytes()[:60])
    assert ["004.png" in problem for problem in read().kinds[0].problems] == [True]


def test_folders_do_not_stand_in_for_tables_that_are_refused(read, tmp_path):
    write_classes(tmp_path / "set", 20)
    for name in ("old.csv", "new.csv"):
        (tmp_path / "set" / name).write_text("image,caption\n")
    reading = read()
    assert (reading.kinds[0].kind, reading.likeliest_refusal) == ("classification", "pairs")


def test_files_are_unpacked_and_decoded_once_until_they_change(read, scenes, tmp_path, monkeypatch):
    shutil.copytree(scenes / "val", tmp_path / "set/val")
    broken = tmp_path / "set/val/00001.png"
    broken.write_bytes(broken.read_bytes()[:60])
    for name in ("a.csv", "other.csv"):
        shutil.copy(scenes / "val.csv", tmp_path / "set" / name)
    assert read().tables == ["a.csv", "other.csv"]
    (first,) = read(**{"data.train": "data/a.csv"}).kinds
    decoded, unpacked, decode, unpack = [], [], inspection.decoding_problems, archives._unpack
    monkeypatch.setattr(inspection, "decoding_problems", lambda images: decoded.append(len(images)) or decode(images))
    monkeypatch.setattr(archives, "_unpack", lambda *given: unpacked.append(given) or unpack(*given))
    assert read(**{"data.train": "data/a.csv"}).kinds == [first]
    assert (decoded, unpacked, len(first.problems)) == ([1], [], 1)
    (tmp_path / "upload/set.zip").unlink()
    shutil.copy(scenes / "val/00001.png", broken)
    assert read(**{"data.train": "data/a.csv"}).kinds[0].problems == []
    assert decoded == [1, 60]


def test_work_follows_the_model_and_the_plan():
    facts = {"samples": 3200, "images": 3200, "words": 10}
    plan = read_settings("deit_roberta") | {"text.model": "FacebookAI/roberta-base"}
    full = work_of(plan, facts)
    # DeiT-small's paper gives 4.6 G multiply-adds, and RoBERTa-base has 85 M weights in its blocks.
    assert full.a_step == pytest.approx(3 * 32 * 2 * (4.6e9 + 85e6 * 15), rel=0.03)
    assert full.steps == 500
    frozen = work_of(plan | {"image.freeze": "all"}, facts)
    assert frozen.a_step == pytest.approx(3 * 32 * 2 * 85e6 * 15, rel=0.03)
    adapting = work_of(read_settings("adapt") | {"init": "someone/not-here"}, facts)
    assert adapting.downloads and adapting.once > adapting.steps * adapting.a_step
    tuning = {"task": "classification", "init": "vit_base_patch16_siglip_224"}  # its pooler has a learned query
    unknown = work_of(tuning | {"init": "someone/not-here"}, {"an_epoch": 64}).a_step
    assert unknown < work_of(tuning, {"an_epoch": 64}).a_step < 1.05 * unknown
    assert 1e8 < operations_a_second("cpu") < 1e14
