"""Masks, COCO files and label tables as tools and people really write them."""

import json
import unicodedata

import numpy as np
import pytest
from annotated_layouts import NAMES, coco_of, random_set, read, save, voc_of, write
from PIL import Image, ImageFilter

from queuepretrain import UserError
from queuepretrain.data.images import ORIENTATION_TAG, open_image

OBJECT = np.zeros((64, 96), np.uint8)
OBJECT[16:48, 24:72] = 1
PHOTO = random_set(0)["train"][0]


def mask_set(folder, *masks, suffix="png"):
    for index, mask in enumerate(masks):
        save(folder / f"images/{index}.png", np.full_like(OBJECT, index))
        save(folder / f"masks/{index}.{suffix}", np.uint8(mask))
    return folder


def with_pixel(value):
    mask = 255 * OBJECT
    mask[20, 30] = value
    return mask


BLURRED = np.asarray(Image.fromarray(255 * OBJECT).filter(ImageFilter.GaussianBlur(2)))


@pytest.mark.parametrize(
    ("mask", "suffix"),
    [
        (with_pixel(254), "png"),
        (with_pixel(7), "png"),
        (254 * OBJECT, "png"),
        (BLURRED, "png"),
        (np.roll(255 * OBJECT, 3), "jpg"),
        (np.stack([BLURRED] * 3, 2), "jpg"),
    ],
)
def test_black_and_white_masks_with_greys_are_cut_at_128(tmp_path, mask, suffix):
    splits = read("segmentation", mask_set(tmp_path, mask, 255 * OBJECT, suffix=suffix), val=tmp_path)
    assert splits.train.classes == ["0", "255"]
    stored = np.atleast_3d(Image.open(tmp_path / f"masks/0.{suffix}"))[..., 0]
    for part in (splits.train, splits.val):
        np.testing.assert_array_equal(part.targets[0].indices(), stored >= 128)
    assert "cut at 128" in splits.skips.notes[0]


def test_classes_beside_a_void_are_not_taken_for_soft_edges(tmp_path):
    mask = np.full_like(OBJECT, 255)
    mask[:4], mask[10:20, :9], mask[30:34, :4], mask[40:50, :9] = 0, 1, 2, 200
    train = read("segmentation", mask_set(tmp_path, mask)).train
    assert (train.classes, train.targets[0].indices()[60, 60]) == (["0", "1", "2", "200"], 255)


def test_white_is_a_class_among_grey_levels(tmp_path):
    mask = 255 * OBJECT
    mask[:8] = 128
    mask_set(tmp_path, mask)
    assert read("segmentation", tmp_path).train.classes == ["0", "128", "255"]
    assert read("segmentation", tmp_path, classes="a,b,c").train.targets[0].indices()[30, 30] == 2
    assert read("segmentation", tmp_path, ignore_index=255).train.classes == ["0", "128"]


@pytest.mark.parametrize(
    ("masks", "suffix", "message"),
    [
        ([OBJECT, 255 * OBJECT], "png", r"0\.png holds 0 and 1, but .*1\.png holds 0 and 255"),
        ([3 * OBJECT], "jpg", "JPEG changes a mask's values"),
        ([128 * OBJECT, 255 * OBJECT], "jpg", "JPEG changes a mask's values"),
    ],
)
def test_masks_whose_meaning_is_unsure_are_refused(tmp_path, masks, suffix, message):
    with pytest.raises(UserError, match=message):
        read("segmentation", mask_set(tmp_path, *masks, suffix=suffix))


def test_another_sets_masks_are_matched_to_the_classes_by_name(tmp_path):
    write(mask_set(tmp_path / "a", OBJECT) / "_classes.csv", "Pixel Value, Class", "0, road", "1, car")
    write(mask_set(tmp_path / "b", 1 - OBJECT) / "_classes.csv", "Class;Pixel Value;", '"car";0.0;', "road;1;")
    np.testing.assert_array_equal(
        read("segmentation", tmp_path / "a", val=tmp_path / "b").val.targets[0].indices(), OBJECT
    )


def test_masks_are_read_before_polygons_and_never_as_a_class(tmp_path):
    write(mask_set(tmp_path, OBJECT) / "labels/0.txt", "0 0 0 1 0 1 1")
    for described in ("names: [a, b]", "names: [a, b]\ntrain: images"):
        write(tmp_path / "data.yaml", described)
        np.testing.assert_array_equal(read("segmentation", tmp_path).train.targets[0].indices(), OBJECT)
    with pytest.raises(UserError, match="and their masks, and no class folders: use task=segmentation"):
        read("classification", tmp_path)


def coco_file(folder, change=None, **first_note):
    PHOTO.save(folder)
    coco = coco_of([PHOTO])
    coco["annotations"][0] |= first_note
    if change:
        change(coco)
    return write(folder / "coco.json", json.dumps(coco))


def run_lengths(region):
    edges = np.flatnonzero(np.diff(region.T.ravel(), prepend=False))
    return {"size": list(region.shape), "counts": np.diff([0, *edges, region.size]).tolist()}


@pytest.mark.parametrize("every", [True, False])
def test_cvats_masks_are_objects_though_marked_as_crowds(tmp_path, every):
    def as_masks(coco):
        for note, (label, _) in list(zip(coco["annotations"], PHOTO.things, strict=True))[: 3 if every else 1]:
            note |= {"iscrowd": 1, "segmentation": run_lengths(PHOTO.mask() == label + 1)}
            note |= {} if every else {"attributes": {"occluded": False}}

    path = coco_file(tmp_path, as_masks)
    assert read("detection", path).train.targets[0].iscrowd.tolist() == [0, 0, 0]
    np.testing.assert_array_equal(read("segmentation", path).train.targets[0].indices(), PHOTO.mask())


def test_a_set_with_no_target_is_refused(tmp_path):
    write(PHOTO.save(tmp_path).with_suffix(".xml"), voc_of(PHOTO).replace("</name>", "</name><difficult>1</difficult>"))
    with pytest.raises(UserError, match="none is a target"):
        read("detection", tmp_path)


@pytest.mark.parametrize("shape", [(8,), (4, 2), (1, 4, 2)])
def test_polygons_are_read_however_they_are_nested(tmp_path, shape):
    polygon = np.reshape(coco_of([PHOTO])["annotations"][0]["segmentation"], shape).tolist()
    path = coco_file(tmp_path, segmentation=polygon, bbox=None)
    np.testing.assert_array_equal(read("segmentation", path).train.targets[0].indices(), PHOTO.mask())
    assert tuple(read("detection", path).train.targets[0].boxes[0]) == PHOTO.things[0][1]


@pytest.mark.parametrize(
    ("change", "note", "message"),
    [
        (None, {"id": 5, "segmentation": [[1, 1, 9, 1, 9, 9, 1]]}, r"annotation 1 \(id 5\): a polygon must be pairs"),
        (None, {"segmentation": {"size": [10, 10], "counts": [5, 5, 90]}}, "annotation 1.*its mask is 10x10"),
        (None, {"segments_info": []}, "panoptic"),
        (lambda coco: coco["images"].append({"id": 0, "file_name": "b.png"}), {}, "'b.png' both have the id 0"),
        (lambda coco: coco["categories"].append({"id": 7, "name": "eel"}), {}, "'eel' both have the id 7"),
    ],
)
def test_a_wrong_coco_entry_is_named(tmp_path, change, note, message):
    with pytest.raises(UserError, match=rf"coco\.json.*{message}"):
        read("segmentation", coco_file(tmp_path, change, **note))


@pytest.mark.parametrize("suffix", ["tif", "jpg"])
def test_a_rotated_file_has_the_size_at_which_it_is_shown(tmp_path, suffix):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    image = save(tmp_path / f"a.{suffix}", 255 * OBJECT, exif=exif)
    size = "<size><width>96</width><height>64</height></size><object>"
    write(tmp_path / "a.xml", voc_of(PHOTO._replace(things=[(0, (24, 8, 72, 48))])).replace("<object>", size))
    (objects,) = read("detection", tmp_path).train.targets
    assert objects.geometry.size == open_image(image).size == (64, 96)
    assert objects.boxes.tolist() == [[16, 24, 56, 72]]


def label_table(folder, labels, images=None):
    images = images or range(len(labels))
    for image in images:
        save(folder / f"{image}.png", np.full((8, 8), image, np.uint8))
    return write(folder / "t.csv", "image,label", *(f'{i}.png,"{x}"' for i, x in zip(images, labels, strict=True)))


@pytest.mark.parametrize(
    ("labels", "classes", "targets"),
    [
        (["Cat", "cat", "cat", unicodedata.normalize("NFD", "café"), "café"], ["café", "cat"], [1, 1, 1, 0, 0]),
        (["a\xa0b", "a\xa0b", "a b", "A  b\0", "c"], ["a b", "c"], [0, 0, 0, 0, 1]),
        (["ab", "ab", "\uff41b", "c"], ["ab", "c"], [0, 0, 0, 1]),
        (["1", "1", "1.0", "1.5"], ["1", "1.5"], [0, 0, 0, 1]),
        (["K", "k"], ["K", "k"], [0, 1]),
        (["a\xa0b", "c"], ["a b", "c"], [0, 1]),
        (["orange", "juice", "orange juice"], ["juice", "orange", "orange juice"], [1, 0, 2]),
        (["tench, Tinca tinca", "red shirt", "red hat"], ["red hat", "red shirt", "tench, Tinca tinca"], [2, 1, 0]),
    ],
)
def test_spellings_of_one_label_are_one_class(tmp_path, labels, classes, targets):
    train = read("classification", label_table(tmp_path, labels)).train
    assert (train.classes, train.targets) == (classes, targets)


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        (["spot mould", "mould spot", "tear"], None),
        (["spot", "mould", "tear", "spot mould", "spot tear"], None),
        (["spot", "mould", "spot|mould"], None),
        (["spot", "mould", "spot/mould"], None),
        (["spot", "tear", "wet;spot"], None),
        (["['spot']", "['tear']", "['spot', 'tear']"], None),
        (["spot", "tear", "spot", "tear"], [0, 0, 1, 1]),
    ],
)
def test_several_labels_for_an_image_are_refused(tmp_path, labels, images):
    with pytest.raises(UserError, match=r"several labels.*task=multilabel"):
        read("classification", label_table(tmp_path, labels, images))


def test_thumbnails_in_class_folders_are_left_out(tmp_path):
    for name in NAMES:
        for place in ("a.jpg", "@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg"):
            save(tmp_path / name / place, PHOTO.pixels)
    assert read("classification", tmp_path).train.images == [str(tmp_path / name / "a.jpg") for name in NAMES]


def test_a_broken_line_of_a_legend_does_not_shift_the_later_classes(tmp_path):
    write(mask_set(tmp_path, OBJECT) / "labelmap.txt", "# name:colour", "sky:0,0,0::", "bus:9,,9::", "car:1,2,3::")
    with pytest.raises(UserError, match=r"labelmap\.txt, line 3"):
        read("segmentation", tmp_path)


@pytest.mark.parametrize("name", [None, " "])
def test_a_class_with_no_name_is_refused(tmp_path, name):
    PHOTO.save(tmp_path)
    coco = coco_of([PHOTO])
    coco["categories"][0]["name"] = name
    with pytest.raises(UserError, match="a class has no name"):
        read("detection", write(tmp_path / "a.json", json.dumps(coco)))
