"""Each layout gives back the parts, boxes and masks that were written, and what is unsure is refused."""

import json
import os
import shutil
import subprocess
import sys

import annotated_layouts as layouts
import numpy as np
import pytest
from annotated_layouts import NAMES, random_set, read, save, save_yolo, write, write_yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from queuepretrain import UserError
from queuepretrain.config.finetuning import AnnotatedDataConfig
from queuepretrain.data.images import open_image
from queuepretrain.data.layout import boundary
from queuepretrain.tasks.check import check_annotated

PART_NAMES = st.sampled_from(
    [("train", "val", "test"), ("train", "valid"), ("Training", "Validation", "Testing"), ("TRAIN", "Val", "test")]
)
CASES = [("detection", writer) for writer in layouts.BOXES] + [("segmentation", writer) for writer in layouts.MASKS]


def assert_holds(part, photos, task):
    assert len(part) == len(photos)
    for image, target, photo in zip(part.images, part.targets, photos, strict=True):
        np.testing.assert_array_equal(open_image(image), photo.pixels)
        if task == "detection":
            np.testing.assert_allclose(target.boxes, [box for _, box in photo.things], atol=1e-3)
            assert [part.classes[label] for label in target.labels] == [NAMES[label] for label, _ in photo.things]
        else:
            assert part.classes in (["background", *NAMES], list("0123"))
            np.testing.assert_array_equal(target.indices(), photo.mask())


@pytest.mark.parametrize(("task", "writer"), CASES)
@settings(max_examples=5, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10_000), names=PART_NAMES)
def test_a_random_set_reads_back(tmp_path_factory, task, writer, seed, names):
    parts = random_set(seed, names)
    root, *others = writer(tmp_path_factory.mktemp("set"), parts)
    for source in (root, *others):
        splits = read(task, source)
        assert_holds(splits.train, parts[names[0]], task)
        assert_holds(splits.val, parts[names[1]], task)
    assert_holds(read(task, root, val=root).val, parts[names[1]], task)


@pytest.mark.parametrize("writer", [layouts.yolo_folders, layouts.coco_from_roboflow, layouts.voc_from_roboflow])
def test_a_test_part_validates_only_in_want_of_a_validation_part(tmp_path, writer):
    parts = random_set(0, ("train", "test"))
    splits = read("detection", writer(tmp_path, parts)[0])
    assert_holds(splits.train, parts["train"], "detection")
    assert_holds(splits.val, parts["test"], "detection")


def test_a_test_part_is_never_trained_on(tmp_path):
    parts = random_set(0)
    layouts.yolo_folders(tmp_path / "a", parts)
    write_yaml(tmp_path / "a/data.yaml", train="Images", val="Images/val", test="Images/test")
    assert_holds(read("detection", tmp_path / "a").train, parts["train"], "detection")
    layouts.yolo_folders(tmp_path / "b", {"test": parts["test"]})
    with pytest.raises(UserError, match="no training part, only test"):
        read("detection", tmp_path / "b")
    assert_holds(read("detection", tmp_path / "b/Images/test").train, parts["test"], "detection")


def test_a_lone_test_folder_among_others_is_still_a_test_part(tmp_path):
    layouts.voc_from_roboflow(tmp_path, random_set(0, ["test"]))
    write(tmp_path / "notes/read_me.md")
    with pytest.raises(UserError, match="no training part, only test"):
        read("detection", tmp_path)


def test_a_yaml_that_validates_on_its_training_images_has_no_validation_part(tmp_path):
    parts = random_set(0, ["Train"])
    layouts.yolo_folders(tmp_path, parts)
    write(tmp_path / "Train.txt", *(f"data/Images/Train/{photo.stem}.png" for photo in parts["Train"]))
    splits = read("detection", write_yaml(tmp_path / "data.yaml", Train="Train.txt", val="Images/Train", test=None))
    assert_holds(splits.train, parts["Train"], "detection")
    assert splits.val is None


def test_a_part_without_annotations_is_passed_over(tmp_path):
    layouts.yolo_from_roboflow(tmp_path, random_set(0))
    shutil.rmtree(tmp_path / "val")
    shutil.rmtree(tmp_path / "test/labels")
    splits = read("detection", tmp_path)
    assert splits.val is None
    assert "'../val/images' does not exist" in splits.skips.notes[0]


def test_vocs_trainval_does_not_hold_the_validation_images(tmp_path):
    parts = random_set(3)
    folder = layouts.voc_devkit(tmp_path, parts)[1]
    (folder / "ImageSets/Main/train.txt").unlink()
    assert_holds(read("detection", folder).train, parts["train"], "detection")
    named = read("detection", folder / "ImageSets/Main/trainval.txt")
    assert_holds(named.train, parts["train"] + parts["val"], "detection")
    assert_holds(named.val, parts["test"], "detection")


def test_class_folders_under_parts_of_any_spelling(tmp_path):
    parts = random_set(1, ("Training", "Testing"))
    splits = read("classification", layouts.class_folders(tmp_path, parts)[0])
    assert splits.train.classes == NAMES
    assert [len(splits.train), len(splits.val)] == [3 * len(photos) for photos in parts.values()]


def test_ade20k_names_its_classes_and_leaves_0_void(tmp_path):
    parts = random_set(0, ("training", "validation"))
    layouts.parts_below_masks(tmp_path, parts)
    rows = (f"{value}\t0.1\t11\t2\t{name}" for value, name in enumerate(NAMES, 1))
    write(tmp_path / "objectInfo150.txt", "Idx\tRatio\tTrain\tVal\tName", *rows)
    train = read("segmentation", tmp_path).train
    assert train.classes == NAMES
    np.testing.assert_array_equal(train.targets[0].indices(), parts["training"][0].mask() - np.uint8(1))


def test_what_is_unrecognised_or_ambiguous_is_refused_with_what_was_found(tmp_path):
    (photo, *_) = random_set(0)["train"]
    photo.save(tmp_path / "images")
    write(tmp_path / "images/a.json", '{"shapes": []}')
    for task in ("detection", "segmentation"):
        with pytest.raises(UserError, match=r"holds 1 \.json, 1 \.png files \(in images/\), and no layout"):
            read(task, tmp_path)
    save_yolo(photo, tmp_path / "images", tmp_path / "labels")
    write(tmp_path / "all.json", json.dumps(layouts.coco_of([photo])))
    with pytest.raises(UserError, match=r"several sets.*all\.json \(COCO\).*labels \(YOLO\)"):
        read("detection", tmp_path)
    for named in ("all.json", "labels"):
        np.testing.assert_allclose(
            read("detection", tmp_path / named).train.targets[0].boxes[0], photo.things[0][1], 1e-5
        )


def test_two_years_of_voc_are_not_merged(tmp_path):
    folder = layouts.voc_devkit(tmp_path, random_set(0))[1]
    shutil.copytree(folder, folder.with_name("VOC2007"))
    with pytest.raises(UserError, match=r"several sets.*VOC2007.*VOC2012"):
        read("detection", tmp_path)


def test_an_unrelated_yaml_above_the_set_names_nothing(tmp_path):
    save_yolo(random_set(0)["train"][0], tmp_path / "cars/images", tmp_path / "cars/labels")
    write_yaml(tmp_path / "data.yaml", train="other/images", names=["cat", "dog", "eel"])
    assert read("detection", tmp_path / "cars").train.classes == ["0", "1", "2"]
    write(tmp_path / "cars/classes.txt", "car", "bus", "fire\xa0engine")
    assert read("detection", tmp_path / "cars").train.classes == ["car", "bus", "fire engine"]
    (tmp_path / "cars/classes.txt").unlink()
    write_yaml(tmp_path / "data.yaml", train="cars/images")
    assert read("detection", tmp_path / "cars").train.classes == NAMES


@pytest.mark.parametrize(("points", "described"), [(".7 .7 .8 .8", {"kpt_shape": [2, 2]}), (".7 .7 2 0 0 0", {})])
def test_yolo_keypoints_are_not_a_polygon(tmp_path, points, described):
    save(tmp_path / "images/a.png", np.zeros((64, 96), np.uint8))
    write(tmp_path / "labels/a.txt", f"0 .75 .75 .25 .25 {points}")
    write_yaml(tmp_path / "data.yaml", train="images", **described)
    assert read("detection", tmp_path).train.targets[0].boxes.tolist() == [[60, 40, 84, 56]]
    if described:
        (tmp_path / "data.yaml").unlink()
        with pytest.raises(UserError, match="may be a polygon, or a box with keypoints"):
            read("detection", tmp_path)


def test_voc_takes_the_image_beside_its_file_in_any_case(tmp_path):
    photo = random_set(0)["train"][0]._replace(stem="a")
    for name in ("a.JPG", "previews/a.jpg", "b.jpg"):
        save(tmp_path / name, photo.pixels)
    write(tmp_path / "a.XML", layouts.voc_of(photo))
    splits = read("detection", tmp_path)
    assert splits.train.images == [str(tmp_path / "a.JPG")]
    assert splits.skips.omissions() == {"images with no annotation, or in no part": 2}


@pytest.mark.parametrize("is_uploaded", [False, True])
@pytest.mark.parametrize("prefix", ["..\\..\\studio\\media\\upload\\4\\", "/data/upload/4/", "C:\\Users\\me\\photos\\"])
def test_label_studios_coco_paths_are_found_by_name(tmp_path, monkeypatch, prefix, is_uploaded):
    if is_uploaded:
        monkeypatch.setenv(boundary.VARIABLE, str(tmp_path))
    photos = random_set(0)["train"]
    for photo in photos:
        photo.save(tmp_path / "images")
    write(tmp_path / "result.json", json.dumps(layouts.coco_of(photos, prefix)))
    for source in (tmp_path, tmp_path / "result.json"):
        assert_holds(read("detection", source).train, photos, "detection")


def test_an_uploads_own_paths_never_reach_the_servers_files(tmp_path, monkeypatch):
    photos, upload, elsewhere = random_set(0)["train"], tmp_path / "upload", tmp_path / "elsewhere"
    for photo in photos:
        photo.save(upload / "images")
        photo.save(elsewhere)
    write(upload / "result.json", json.dumps(layouts.coco_of(photos, f"{elsewhere}/")))
    monkeypatch.setenv(boundary.VARIABLE, str(upload))
    images = read("detection", upload).train.images
    assert sorted(images) == sorted(map(str, (upload / "images").iterdir()))

    os.remove(images[0])
    with pytest.raises(UserError, match="outside the upload, and no uploaded image"):
        read("detection", upload)


def test_numbered_objects_in_a_table_take_the_typed_names(tmp_path):
    save(tmp_path / "a.png", np.zeros((20, 20), np.uint8))
    record = {"file_name": "a.png", "objects": [{"bbox": [1, 2, 3, 4], "category": 2}]}
    write(tmp_path / "metadata.jsonl", json.dumps(record))
    for typed in (None, NAMES):
        train = read("detection", tmp_path, classes=typed).train
        assert (train.classes, train.targets[0].labels.tolist()) == (typed or ["0", "1", "2"], [2])


def test_turned_rectangles_give_the_box_around_them(tmp_path):
    save(tmp_path / "a.png", np.zeros((100, 200), np.uint8))
    value = {"x": 50, "y": 20, "width": 20, "height": 10, "rotation": 90, "rectanglelabels": ["bus"]}
    result = {
        "from_name": "a",
        "type": "rectanglelabels",
        "value": value,
        "original_width": 200,
        "original_height": 100,
    }
    tasks = [{"data": {"image": "a.png"}, "annotations": notes} for notes in ([{"result": [result]}], [])]
    box = '<box label="bus" xtl="75" ytl="35" xbr="115" ybr="45" rotation="90"/>'
    xml = f'<annotations><image name="a.png" width="200" height="100">{box}</image></annotations>'
    for source in (write(tmp_path / "a.json", json.dumps(tasks)), write(tmp_path / "a.xml", xml)):
        (objects,) = read("detection", source).train.targets
        np.testing.assert_allclose(objects.boxes, [[90, 20, 100, 60]], atol=1e-3)


def test_a_job_reads_nothing_outside_its_upload(tmp_path, monkeypatch):
    (photo, *_) = random_set(0)["train"]
    save_yolo(photo, tmp_path / "private/images", tmp_path / "private/labels")
    listed = write(tmp_path / "upload/all.txt", str(tmp_path / f"private/images/{photo.stem}.png"))
    described = write_yaml(tmp_path / "upload/data.yaml", train="../private/images")
    assert [len(read("detection", source).train) for source in (listed, described)] == [1, 1]
    monkeypatch.setenv(boundary.VARIABLE, str(tmp_path / "upload"))
    for source in (listed, described):
        with pytest.raises(UserError):
            read("detection", source)


def test_the_check_says_what_training_would_read(tmp_path):
    parts = random_set(5)
    layouts.yolo_folders(tmp_path, parts)
    unlabelled = save(tmp_path / "Images/train/extra.png", np.ones((9, 9), np.uint8))
    unlabelled.with_name("cut.png").write_bytes(next((tmp_path / "Images/val").iterdir()).read_bytes()[:200])
    write(tmp_path / "Images/train/scan.pdf")
    found = check_annotated("detection", AnnotatedDataConfig(train=tmp_path))
    assert (found["layout"], found["classes"]) == ("YOLO", NAMES)
    assert (found["images"], found["val_images"]) == (len(parts["train"]) + 2, len(parts["val"]))
    left_out = {"unreadable images": 1, "images of the test part": len(parts["test"]), "unread .pdf files": 1}
    assert found["left_out"] == left_out
    assert "cut.png" in found["problems"][0]
    assert "2 images have no label file" in found["notes"][0]


def test_reading_a_set_needs_no_torch(tmp_path):
    layouts.coco_from_roboflow(tmp_path, random_set(0))
    program = (
        "import sys; from queuepretrain.tasks.check import *\n"
        "for task in ('detection', 'segmentation'): check_annotated(task, AnnotatedDataConfig(train=sys.argv[1]))\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 0


def test_a_folder_beside_train_that_names_no_part_is_remarked_on(tmp_path):
    layouts.yolo_folders(tmp_path, random_set(0, ("train", "held")))
    assert any("some lie under train/" in note for note in read("detection", tmp_path).skips.notes)


def test_cocos_images_are_found_in_their_parts_folder_under_images(tmp_path):
    parts = random_set(0)
    for name, photos in parts.items():
        for photo in photos:
            photo.save(tmp_path / "images" / name)
        write(tmp_path / f"annotations/{name}.json", json.dumps(layouts.coco_of(photos)))
    assert_holds(read("detection", tmp_path).val, parts["val"], "detection")
