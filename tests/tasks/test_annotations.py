import json

import numpy as np
import pytest
import torch
from annotated_layouts import read as read_set
from annotated_scenes import SIZE, write_classes, write_coco, write_masks, write_voc, write_yolo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from queuepretrain import UserError
from queuepretrain.data.batching.augment import apply_views, random_views
from queuepretrain.data.images import ORIENTATION_TAG, open_image
from queuepretrain.generated.scenes import SHAPES, random_scenes
from queuepretrain.tasks.choice import task_named

SCENES = random_scenes(8, 0, SIZE)


def read(task, source, **settings):
    return read_set(task, source, **settings).train


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def extent(region):
    rows, columns = np.nonzero(region)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    ("write", "part"),
    [
        (write_coco, ""),
        (write_voc, ""),
        (write_voc, "ImageSets/Main/all.txt"),
        (write_yolo, ""),
        (write_yolo, "data.yaml"),
        (write_yolo, "images/train"),
    ],
)
def test_each_format_gives_the_same_boxes(tmp_path, write, part):
    data = read("detection", write(tmp_path) / part)
    assert data.space.classes == list(SHAPES)
    for objects, scene in zip(data.targets, SCENES, strict=True):
        np.testing.assert_allclose(objects.boxes, [thing.box for thing in scene.things], atol=1e-3)
        assert objects.labels.tolist() == [SHAPES.index(thing.shape) for thing in scene.things]


def test_yolo_numbers_without_names_mean_the_same_in_validation(tmp_path):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    (tmp_path / "labels/train/000.txt").write_text("10 .5 .5 .2 .2\n2 .5 .5 .4 .4")
    train = read("detection", tmp_path)
    val = read("detection", tmp_path, classes=train.space.classes)
    assert train.targets[0].labels.tolist() == val.targets[0].labels.tolist() == [10, 2]


def test_a_voc_folder_stands_for_the_split_that_is_wanted(tmp_path):
    write_voc(tmp_path)
    (tmp_path / "ImageSets/Main/train.txt").write_text("000\n001\n002")
    (tmp_path / "ImageSets/Main/val.txt").write_text("003")
    splits = read_set("detection", tmp_path, val=tmp_path)
    assert (len(splits.train), len(splits.val)) == (3, 1)


def test_class_folders_under_train_and_val(tmp_path):
    write_classes(tmp_path / "train", 12)
    write_classes(tmp_path / "val", 5)
    splits = read_set("classification", tmp_path)
    assert (splits.train.classes, len(splits.train), len(splits.val)) == (["black", "grey", "white"], 12, 5)


def test_a_label_table_with_blanks_and_another_case(tmp_path):
    for name in "abc":
        Image.new("L", (8, 8)).save(tmp_path / f"{name}.png")
    (tmp_path / "t.csv").write_text("Image;Label\na.png;007\nb.png;\nc.png;CAT\n")
    assert read("classification", tmp_path / "t.csv", classes=["cat", "007"]).targets == [1, 0]
    with pytest.raises(UserError, match=r"t\.csv.*a\.png.*unknown label '007'"):
        read("classification", tmp_path / "t.csv", classes=["cat", "dog"])


def test_coco_polygons_become_masks_and_crowds_are_ignored(tmp_path):
    path = write_coco(tmp_path)
    crowd = {"iscrowd": 1, "segmentation": {"size": [64, 96], "counts": [0, 64, 95 * 64]}}
    edit_json(path, lambda coco: coco["annotations"].append(coco["annotations"][0] | crowd))
    data, expected = read("segmentation", path), np.zeros((64, 96), np.uint8)
    expected[:, 0] = 255
    for thing in SCENES[0].things:
        expected[thing.box[1] : thing.box[3], thing.box[0] : thing.box[2]] = 1 + SHAPES.index(thing.shape)
    assert data.space.classes == ["background", *SHAPES]
    np.testing.assert_array_equal(data.targets[0].indices(), expected)


def test_palette_masks_void_and_black_and_white_masks(tmp_path):
    write_masks(tmp_path)
    palette = SCENES[0].mask().convert("P")
    palette.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0, 0, 0, 200])
    palette.save(tmp_path / "masks/000.png")
    np.testing.assert_array_equal(read("segmentation", tmp_path).targets[0].indices(), SCENES[0].mask())
    void = read("segmentation", tmp_path, ignore_index=0)
    assert (void.space.classes, void.targets[0].indices()[0, 0]) == (["1", "2", "3"], 255)
    for index, scene in enumerate(SCENES):
        scene.mask().point(lambda value: 255 * bool(value)).save(tmp_path / f"masks/{index:03}.png")
    np.testing.assert_array_equal(read("segmentation", tmp_path).targets[0].indices(), np.asarray(SCENES[0].mask()) > 0)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.new("L", (48, 32)), "the mask is 48x32, but its image is 96x64"),
        (Image.new("L", SIZE, 9), "unknown label 9"),
        (Image.new("RGB", SIZE, "red"), "is a colour picture"),
    ],
)
def test_a_wrong_mask_is_named(tmp_path, mask, message):
    mask.save(write_masks(tmp_path) / "masks/003.png")
    with pytest.raises(UserError, match=rf"003\.png.*{message}"):
        read("segmentation", tmp_path, classes=["background", *SHAPES])


@pytest.mark.parametrize(("line", "message"), [("7 .5 .5 .1 .1", "unknown label 7"), ("0 48 32 9 9", "from 0 to 1")])
def test_a_wrong_yolo_line_is_named(tmp_path, line, message):
    (write_yolo(tmp_path) / "labels/train/002.txt").write_text(f"\n{line}")
    with pytest.raises(UserError, match=rf"002\.txt, line 2.*{message}"):
        read("detection", tmp_path)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_annotations_drawn_before_an_exif_rotation_follow_it(tmp_path, orientation):
    path, stored, exif = write_coco(tmp_path, 1), Image.new("L", SIZE), Image.Exif()
    stored.paste(255, SCENES[0].things[0].box)
    exif[ORIENTATION_TAG] = orientation
    stored.save(tmp_path / "images/000.png", exif=exif)
    edit_json(path, lambda coco: coco.update(annotations=coco["annotations"][:1]))
    shown = np.asarray(open_image(tmp_path / "images/000.png"))[..., 0] > 0
    assert read("detection", path).targets[0].boxes[0].tolist() == extent(shown)
    np.testing.assert_array_equal(read("segmentation", path).targets[0].indices() > 0, shown)


@given(st.integers(0, 10_000), st.integers(0, 50), st.integers(0, 30))
def test_augmentation_moves_boxes_and_masks_with_the_image(seed, left, top):
    torch.manual_seed(seed)
    pixels, views = torch.zeros(1, 3, 64, 96), random_views(1, 0.4, True, torch.device("cpu"))
    pixels[..., top : top + 30, left : left + 40] = 1
    target = {"boxes": torch.tensor([[left, top, left + 40.0, top + 30]]), "labels": torch.tensor([0])}
    moved, (boxes,) = apply_views(pixels, views), task_named("detection").augment([target], views, (64, 96))
    shown, mask = moved[0, 0] > 0.5, task_named("segmentation").augment(pixels[:, :1], views, (64, 96))[0, 0] > 0
    assert (shown != mask).sum() <= 8  # corners
    if len(boxes["boxes"]):
        assert boxes["boxes"][0].tolist() == pytest.approx(extent(shown.numpy()), abs=1)
    else:
        assert shown.sum() * views[0].diagonal().prod().abs() < 0.3 * 40 * 30
