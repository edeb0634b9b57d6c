import io
import json
import shutil
import tarfile

import annotated_layouts as layouts
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from annotated_layouts import random_set, read, save, write
from pair_sets import put_tar
from PIL import Image

import queuepretrain as qp
from queuepretrain.client.bundle import Bundle
from queuepretrain.generated.scenes import random_scenes

TAGS = [["mould"], ["mould", "spot"], [], ["spot", "tear"], ["tear"], ["mould", "spot", "tear"], ["spot"]]
CLASSES = ["mould", "spot", "tear"]
NAMES = [f"{row}.png" for row in range(len(TAGS))]
FLAGS = [[int(name in tags) for name in CLASSES] for tags in TAGS]


@pytest.fixture
def folder(tmp_path):
    for row, name in enumerate(NAMES):
        save(tmp_path / name, np.full((8, 8), row, np.uint8))
    return tmp_path


def table(folder, **columns):
    pd.DataFrame({"image": NAMES, **columns}).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def flag_columns(yes, no):
    return {name: [yes if name in tags else no for tags in TAGS] for name in CLASSES}


def labels_of(part):
    return [[part.classes[label] for label in tags] for tags in part.targets]


@pytest.mark.parametrize(
    "cell",
    [
        *(mark.join for mark in (" ", "|", "; ", ", ", "\n", "/", " + ")),
        str,
        json.dumps,
        lambda tags: str(tuple(tags)) if tags else "",
        lambda tags: str(np.array(tags)),
        lambda tags: str(list(np.array(tags))),
        lambda tags: f"[{', '.join(tags)}]",
        lambda tags: json.dumps({"choices": tags}) if len(tags) > 1 else "".join(tags),  # Label Studio's CSV
    ],
)
def test_labels_listed_in_a_cell(folder, cell):
    source = table(folder, tags=list(map(cell, TAGS)), weight=range(7))
    for known in (None, CLASSES):
        assert labels_of(read("multilabel", source, classes=known).train) == TAGS


@pytest.mark.parametrize(
    "signs", [(1, 0), (1.0, 0.0), (True, False), ("x", ""), ("Yes", "no"), (1, -1), ("1,0", "0.0e+00")]
)
def test_a_column_for_each_class(folder, signs):
    splits = read("multilabel", table(folder, age=range(7), note="", **flag_columns(*signs), is_valid=0))
    assert (splits.train.classes, labels_of(splits.train)) == (CLASSES, TAGS)
    assert "these columns are not read as classes: age, note, is_valid" in splits.skips.notes


def test_other_shapes_of_table(folder):
    numbered = {f"label_{place}": [[*tags, "", "", ""][place] for tags in TAGS] for place in range(3)}
    assert labels_of(read("multilabel", table(folder, **numbered)).train) == TAGS
    assert labels_of(read("multilabel", table(folder, labels=FLAGS), classes=CLASSES).train) == TAGS
    both = table(folder, category="leaf", **flag_columns(1, 0))
    assert labels_of(read("multilabel", both, label_column="mould,spot,tear").train) == TAGS
    frame = pd.DataFrame({"image": [str(folder / name) for name in NAMES], "labels": list(map(np.array, TAGS))})
    assert labels_of(read("multilabel", frame).train) == TAGS
    rows = [
        f'{name},"{label}, black",{int(label in tags)}'
        for name, tags in zip(NAMES, TAGS, strict=True)
        for label in CLASSES
    ]
    long = read("multilabel", write(folder / "t.csv", "image,LabelName,Confidence", *rows)).train
    assert labels_of(long) == [[f"{label}, black" for label in tags] for tags in TAGS]


def test_the_hubs_lists_of_class_numbers_and_shards(folder):
    import datasets

    features = datasets.Features(image=datasets.Image(), labels=datasets.List(datasets.ClassLabel(names=CLASSES[::-1])))
    images = [{"bytes": (folder / name).read_bytes()} for name in NAMES]
    numbers = [[2 - CLASSES.index(name) for name in tags] for tags in TAGS]
    datasets.Dataset.from_dict({"image": images, "labels": numbers}, features).to_parquet(folder / "t.parquet")
    assert labels_of(read("multilabel", folder / "t.parquet").train) == [tags[::-1] for tags in TAGS]
    members = {name: image["bytes"] for name, image in zip(NAMES, images, strict=True)}
    put_tar(folder / "0.tar", members | {f"{row}.json": json.dumps({"tags": tags}) for row, tags in enumerate(TAGS)})
    assert labels_of(read("multilabel", folder / "0.tar").train) == TAGS


def test_roboflows_folders_with_a_class_that_one_part_lacks(tmp_path):
    for part, rows, classes in (("train", range(5), CLASSES), ("valid", [6, 2], ["spot", "mould"])):
        for row in rows:
            save(tmp_path / part / NAMES[row], np.full((8, 8), row, np.uint8))
        lines = [", ".join([NAMES[row], *(str(int(name in TAGS[row])) for name in classes)]) for row in rows]
        write(tmp_path / part / "_classes.csv", ", ".join(["filename", *classes]), *lines)
    splits = read("multilabel", tmp_path)
    assert (labels_of(splits.train), labels_of(splits.val)) == (TAGS[:5], [["spot"], []])


def test_the_training_parts_mark_also_parts_the_validation_labels(folder):
    cells = ["|".join(tags) or "No Finding" for tags in TAGS]
    splits = read(
        "multilabel", table(folder, **{"Finding Labels": cells}, split=["train"] * 2 + ["val"] + ["train"] * 4)
    )
    assert labels_of(splits.val) == [["No Finding"]]


def test_copies_in_class_folders_and_text_files_of_tags(folder):
    for name, tags in zip(NAMES, TAGS, strict=True):
        for place in [*(f"copies/{label}" for label in tags), "files"]:
            (folder / place).mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, folder / place)
        write((folder / "files" / name).with_suffix(".txt"), ", ".join(tags))
    assert sorted(labels_of(read("multilabel", folder / "copies").train)) == sorted(filter(None, TAGS))
    assert labels_of(read("multilabel", folder / "files").train) == TAGS


@pytest.mark.parametrize("layout", [layouts.coco_own_folder, layouts.voc_devkit, layouts.yolo_from_roboflow])
def test_an_image_has_the_classes_of_its_boxes(tmp_path, layout):
    source = layout(tmp_path, random_set(1))[0]
    tags, boxes = read("multilabel", source), read("detection", source)
    for ours, theirs in ((tags.train, boxes.train), (tags.val, boxes.val)):
        assert (ours.images, ours.classes) == (theirs.images, theirs.classes)
        assert ours.targets == [tuple(np.unique(objects.labels)) for objects in theirs.targets]


def test_label_studios_choices_and_cvats_tags(folder):
    results = [[{"from_name": "c", "type": "choices", "value": {"choices": tags}}] for tags in TAGS]
    tasks = [{"data": {"image": n}, "annotations": [{"result": r}]} for n, r in zip(NAMES, results, strict=True)]
    assert labels_of(read("multilabel", write(folder / "export.json", json.dumps(tasks))).train) == TAGS
    marks = ["".join(f'<tag label="{label}"/>' for label in tags) for tags in TAGS]
    images = [f'<image name="{name}">{tags}</image>' for name, tags in zip(NAMES, marks, strict=True)]
    assert (
        labels_of(read("multilabel", write(folder / "a.xml", "<annotations>", *images, "</annotations>")).train) == TAGS
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": ["golden retriever", "cat"] * 3 + ["cat golden retriever"]}, "'golden retriever' may be one label"),
        ({"labels": ["a", "b", "c", "a, b", "a; c", "b; c", ""]}, "in two ways, as in 'a; c' and 'a, b'"),
        ({"labels": ["a", "b", "a b", "a c", "b c", "c|d", ""]}, "in two ways"),
        (flag_columns(1, 0) | {"spot": [0, 1, 0, 1, 0, 1, 2]}, "column 'spot' holds '2'"),
        (flag_columns(1, 0) | {"spot": [0, 1, 0, 1, 0, 1, -1]}, "column 'spot' holds -1"),
        (flag_columns(1, 0) | {"category": "leaf"}, "data.label_column=mould,spot,tear"),
        ({"colour": "red"}, "has no labels.*Columns found: colour"),
        ({"labels": ""}, "no labelled image"),
        ({"labels": '{"a": 1}'}, "where labels are expected"),
    ],
)
def test_an_unsure_reader_says_what_it_found(folder, columns, message):
    with pytest.raises(qp.UserError, match=message):
        read("multilabel", table(folder, **columns))


def test_an_upload_has_the_labels_whatever_their_form(folder):
    source, bundle = table(folder, **flag_columns(1, 0), split=["train"] * 5 + ["val"] * 2), Bundle()
    sent = bundle.take({"task": "multilabel", "data.train": source, "data.label_column": "tear,spot,mould"}, False)
    with tarfile.open(fileobj=io.BytesIO(b"".join(bundle.chunks()))) as archive:
        archive.extractall(folder / "up", filter="data")
    settings = {"classes": sent["data.classes"], "label_column": sent["data.label_column"]}
    there = read("multilabel", folder / "up" / sent["data.train"], **settings)
    assert labels_of(there.train) + labels_of(there.val) == [tags[::-1] for tags in TAGS] and len(there.val) == 2


def test_from_a_table_to_a_report_and_an_export(trained, tmp_path, cli):
    scenes, lines, truths = random_scenes(150, 0, (32, 32), most_things=1), ["image,labels,side,split"], []
    for row, scene in enumerate(scenes):
        save(tmp_path / f"{row}.png", np.asarray(scene.image()))
        thing, part = scene.things[0], "val" if row < 30 else "train"
        truths.append({scene.background} | {"warm"} if thing.colour in ("red", "orange") else {scene.background})
        lines.append(f"{row}.png,{' '.join(truths[-1])},{thing.place},{part}")
    data, page = write(tmp_path / "t.csv", *lines), tmp_path / "r.html"
    checked = json.loads(cli("data", "check", data, "--task", "multilabel", "--json")[1])
    assert (checked["val_images"], checked["classes"]) == (30, ["black", "grey", "warm", "white"])
    loop = {"steps": 40, "lr": 2e-3, "precision": "fp32", "accelerator": "cpu"}
    run = qp.finetune(
        task="multilabel", init=trained, data={"train": data}, head={"lr": 0.02}, train=loop, out=tmp_path / "r"
    )

    result = qp.evaluate(run, data, against=run, by="side", report=page)
    assert result["map"] > 0.9 and {name: result[name] for name in run.metrics} == pytest.approx(run.metrics)
    assert sum(group["images"] for group in result["by"]["groups"].values()) == 30
    assert "Confusion of each label" in page.read_text()
    images = [tmp_path / f"{row}.png" for row in range(30)]
    found = qp.predict(run, images, draw=tmp_path / "drawn")
    assert (
        np.mean([set(one["labels"]) == truth for one, truth in zip(found, truths[:30], strict=True)])
        == result["exact_match"]
    )
    assert len(qp.predict(run, images[0], min_score=0)[0]["labels"]) == 4

    qp.export(run, "timm", tmp_path / "timm")
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        chances = model(transform(Image.open(images[0]))[None]).sigmoid()[0].tolist()
    assert dict(zip(checked["classes"], chances, strict=True)) == pytest.approx(found[0]["scores"], abs=1e-4)
    assert f"{result['min_score']:.4g}" in (tmp_path / "timm/README.md").read_text()
