import base64
import io
import json
import re
import shutil
import weakref
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from pair_sets import as_csv, png, put, put_tar
from PIL import Image

import queuepretrain as qp
from queuepretrain.generated.scenes import random_scenes
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.evaluation import report
from queuepretrain.inference.loaded import LoadedModel

STORED = Path(__file__).parents[1] / "stored_kinds_1"
UNTRAINED = STORED / "contrastive/model"
MARKUP = '<script>alert(1)</script><img src="x" onerror="alert(2)">'


@pytest.fixture(scope="module")
def records(scenes):
    return [
        {
            "image": str(scenes / f"val/{number:05}.png"),
            "caption": scene.caption,
            "ground": scene.background,
            "shelf": ["top", "top", "low", ""][number % 4],
        }
        for number, scene in enumerate(random_scenes(60, 1, (32, 32), most_things=1))
    ]


def table_of(records, path):
    return put(path, as_csv([list(records[0]), *(list(record.values()) for record in records)]))


@pytest.fixture
def table(records, tmp_path):
    return table_of(records, tmp_path / "t.csv")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.source = [], "", path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_against_gives_each_models_own_scores_and_says_which_is_better(trained, table, cli):
    ours, theirs = qp.evaluate(trained, table), qp.evaluate(UNTRAINED, table)
    result = json.loads(cli("evaluate", trained.path, table, "--against", UNTRAINED, "--json")[1])
    against = result.pop("against")
    assert (result, against["scores"]) == (ours, theirs)
    assert len(against["difference"]) == 7
    for name, difference in against["difference"].items():
        assert difference["low"] < difference["value"] == pytest.approx(ours[name] - theirs[name])
    assert against == qp.evaluate(trained, table, against=UNTRAINED)["against"]
    assert " is better than " in cli("evaluate", trained.path, table, "--against", UNTRAINED)[1]
    assert " is worse than " in cli("evaluate", UNTRAINED, table, "--against", trained.path)[1]
    assert "is within noise: +0.00" in cli("evaluate", trained.path, table, "--against", trained.model)[1]


def test_images_that_share_a_caption_are_one_sample(trained, records, tmp_path, cli):
    table = table_of([record | {"caption": record["ground"]} for record in records], tmp_path / "t.csv")
    against = qp.evaluate(trained, table, against=UNTRAINED)["against"]
    assert (against["samples"] <= 3, against["difference"]["mean_recall"]["low"]) == (True, None)
    assert "too few independent samples" in cli("evaluate", trained.path, table, "--against", UNTRAINED)[1]


def test_the_first_model_is_gone_before_the_second_is_loaded(trained, table, monkeypatch):
    alive, counts, start = weakref.WeakSet(), [], LoadedModel.__init__
    monkeypatch.setattr(
        LoadedModel, "__init__", lambda s, *a: counts.append(len(alive)) or alive.add(s) or start(s, *a)
    )
    qp.evaluate(trained, table, against=UNTRAINED, report=table.with_suffix(".html"))
    assert counts == [0, 0]


def test_a_groups_recall_is_against_the_whole_gallery(trained, records, tmp_path):
    broken = [records[0] | {"image": "gone.png", "caption": "lost", "shelf": "lost"}, records[1] | {"caption": ""}]
    table = table_of([*broken, *records], tmp_path / "t.csv")
    groups = qp.evaluate(trained, table, by="Shelf", against=UNTRAINED)["by"]["groups"]
    assert {name: group["images"] for name, group in groups.items()} == {"top": 30, "(blank)": 15, "low": 15}
    texts = list(dict.fromkeys(record["caption"] for record in records))
    right = np.array([[record["caption"] == text for text in texts] for record in records])
    for run, scores_of in ((trained, lambda group: group), (UNTRAINED, lambda group: group["against"]["scores"])):
        model = qp.load(run)
        likeness = (model.encode_images([r["image"] for r in records]) @ model.encode_texts(texts).T).numpy()
        image_hits = np.take_along_axis(right, np.argsort(-likeness, 1)[:, :5], 1).any(1)
        text_hits = np.take_along_axis(right, np.argsort(-likeness, 0)[:5], 0).any(0)
        for name, group in groups.items():
            inside = np.array([(record["shelf"] or "(blank)") == name for record in records])
            assert group["texts"] == right[inside].any(0).sum()
            assert scores_of(group)["image_to_text_R@5"] == pytest.approx(100 * image_hits[inside].mean())
            assert scores_of(group)["text_to_image_R@5"] == pytest.approx(100 * text_hits[right[inside].any(0)].mean())


def test_groups_follow_lists_of_captions_lists_of_tags_and_shards(trained, records, tmp_path):
    tagged = [
        {"image": record["image"], "captions": [f"a {n}", f"b {n}"], "tags": [["x", "y"], ["x"], [], None][n]}
        for n, record in enumerate(records[:4])
    ]
    groups = qp.evaluate(trained, tagged, by="tags")["by"]["groups"]
    assert {name: group["texts"] for name, group in groups.items()} == {"x": 4, "(blank)": 4, "y": 2}
    members = {}
    for n in range(5):
        members |= {f"{n}.png": png(n), f"{n}.txt": f"text {n}", f"{n}.json": json.dumps({"year": 2000 + n % 2})}
    put_tar(tmp_path / "0.tar", members)
    groups = qp.evaluate(trained, tmp_path / "0.tar", by="year")["by"]["groups"]
    assert {name: group["images"] for name, group in groups.items()} == {"2000": 3, "2001": 2}


@pytest.mark.parametrize(
    "kinds", [("zero-shot", "zero-shot"), ("classifier", "zero-shot"), ("zero-shot", "classifier")]
)
def test_accuracy_is_compared_and_grouped(trained, finetuned, records, tmp_path, kinds):
    run, other = (finetuned("classification")[0] if kind == "classifier" else trained for kind in kinds)
    rows = [records[0] | {"image": "gone.png"}, records[1] | {"ground": ""}, *records, *records[:10]]
    table, page = table_of(rows, tmp_path / "t.csv"), tmp_path / "r.html"
    result = qp.evaluate(run, table, label_column="ground", against=other, by="ground", report=page)
    alone = qp.evaluate(other, table, label_column="ground")
    assert result["against"]["scores"] == alone
    assert result["against"]["difference"]["accuracy"]["value"] == pytest.approx(result["accuracy"] - alone["accuracy"])
    assert result["images"] == 70 > 60 > result["against"]["samples"]
    groups = result["by"]["groups"]
    assert {name: group["accuracy"] for name, group in groups.items()} == result["per_class"]
    assert {name: group["against"]["scores"]["accuracy"] for name, group in groups.items()} == alone["per_class"]
    assert Page(page).source.count("<article>") == min(20, round(70 * (1 - result["accuracy"])))


def test_questions_are_grouped_and_an_unknown_answer_is_the_worst(records, tmp_path):
    run = STORED / "vqa/model"
    known = qp.load(run).classes[0]
    rows = [{"image": r["image"], "question": "what?", "answer": known, "kind": "plain"} for r in records[:8]]
    rows += [rows[0] | {"answer": ""}, rows[0] | {"question": "why so?", "answer": "never seen", "kind": "odd"}]
    result = qp.evaluate(run, rows, by="kind", against=run, report=tmp_path / "r.html")
    groups = result["by"]["groups"]
    assert (groups["plain"]["images"], groups["odd"]["images"], groups["odd"]["accuracy"]) == (8, 1, 0)
    assert re.search(
        r"Worst mistakes\s*Query: its right answer has no rank.*?why so\? .*?never saw", Page(tmp_path / "r.html").text
    )


def test_segmenters_are_compared(finetuned, tmp_path):
    run, val = finetuned("segmentation")
    result = qp.evaluate(run, val, against=run, report=tmp_path / "r.html")
    assert result["against"]["difference"]["miou"] == {"value": 0, "low": 0, "high": 0, "verdict": "within noise"}
    assert "of its pixels are wrong" in Page(tmp_path / "r.html").text
    other = shutil.copytree(run.model, tmp_path / "other")
    described = json.loads((other / "model.json").read_text())
    put(other / "model.json", json.dumps(described | {"classes": described["classes"][::-1]}))
    with pytest.raises(qp.UserError, match="same classes"):
        qp.evaluate(run, val, against=other)


def test_detectors_are_compared_grouped_and_their_mistakes_drawn(finetuned, tmp_path):
    run, val = finetuned("detection")
    coco = json.loads(val.read_text())
    coco["images"] = [image | {"camera": "ab"[image["id"] < 8]} for image in coco["images"]]
    coco["annotations"].append(coco["annotations"][0] | {"id": 9999, "bbox": [0, 0, 90, 3]})  # nothing is there to find
    other, data = shutil.copytree(run.model, tmp_path / "other"), put(tmp_path / "val.json", json.dumps(coco))
    put(other / "model.json", json.dumps(json.loads((other / "model.json").read_text()) | {"min_score": 1}))
    options = {"image_root": val.parent / "images"}
    result = qp.evaluate(run, data, against=other, by="camera", report=tmp_path / "r.html", **options)
    verdicts = {name: found["verdict"] for name, found in result["against"]["difference"].items()}
    assert (verdicts["map"], verdicts["recall"]) == ("within noise", "better")
    page = Page(tmp_path / "r.html")
    assert f"map_50{result['map_50']:.4f}" in page.text and "(missed)" in page.text
    assert page.source.count('class="drawn"') == 2 * page.source.count("<article>") > 0
    part = {"images": coco["images"][:8], "annotations": [note for note in coco["annotations"] if note["image_id"] < 8]}
    alone, group = qp.evaluate(run, put(data, json.dumps(coco | part)), **options), result["by"]["groups"]["b"]
    assert [group[name] for name in ("images", "map", "f1")] == pytest.approx([8, alone["map"], alone["f1"]])


def test_plain_scores_cost_no_search_for_mistakes_or_clusters(trained, finetuned, table, monkeypatch):
    for name in ("retrieval._worst_queries", "labels.label_mistakes", "finetuned.FinetunedExam._explained"):
        monkeypatch.delattr(f"queuepretrain.inference.evaluation.{name}")
    monkeypatch.setattr("queuepretrain.inference.evaluation.retrieval.linked_clusters", lambda *_: 1 / 0)
    assert "by" in qp.evaluate(trained, table, by="shelf")
    assert "accuracy" in qp.evaluate(trained, table, label_column="ground")
    assert "miou" in qp.evaluate(*finetuned("segmentation"))


def test_mistakes_are_refused_before_any_model_is_loaded(trained, table, scenes, tmp_path, cli, monkeypatch):
    monkeypatch.delattr(LoadedModel, "__init__")
    notes, detector = put(tmp_path / "notes.html", "<p>mine"), STORED / "detection/model"
    (tmp_path / "folder.html").mkdir()
    labels = put(tmp_path / "l.csv", "image,label\na.png,x\nb.png,y\n")
    images_only = shutil.copytree(UNTRAINED, tmp_path / "images_only")
    put(
        images_only / "model.json",
        json.dumps(json.loads((UNTRAINED / "model.json").read_text()) | {"images_only": True}),
    )
    for run, data, words, message in (
        (trained.path, table, ["--by", "size"], "no column 'size' to group by. Columns found: caption, ground, shelf"),
        (trained.path, table, ["--by", ""], "no column ''"),
        (trained.path, labels, ["--by", "size"], "Columns found: label"),
        (trained.path, table, ["--report", notes], "is not a report"),
        (trained.path, table, ["--report", tmp_path / "folder.html"], "is not a report"),
        (trained.path, table, ["--report", table], "must end in .html"),
        (trained.path, table, ["--report", table / "r.html"], "cannot be written"),
        (trained.path, table, ["--against", scenes], "no model there"),
        (trained.path, table, ["--against", detector], "two of one task"),
        (trained.path, labels, ["--against", images_only], "compares images only"),
        (trained.path, labels, ["--against", UNTRAINED, "--templates", "a photo"], "needs {}"),
        (detector, STORED / "boxes.json", ["--by", "x"], "no column 'x' to group by. Columns found: id, file_name"),
    ):
        code, out, err = cli("evaluate", run, data, *words)
        assert (code, out, message in err) == (2, "", True), err
    assert notes.read_text() == "<p>mine"


def test_models_that_read_different_images_are_not_compared(trained, table, monkeypatch):
    encode = Embedder.encode_images

    def fussy(model, images, on_error):
        return encode(model, ["gone.png", *images[1:]] if model.folder.path == UNTRAINED else images, on_error)

    monkeypatch.setattr(Embedder, "encode_images", fussy)
    with pytest.raises(qp.UserError, match="the same images"):
        qp.evaluate(trained, table, against=UNTRAINED)


def test_the_report_shows_what_the_worst_queries_found(trained, records, tmp_path):
    wrong = "a red circle at the top left on white"
    rows = [*records[1:], records[0] | {"caption": wrong}]
    qp.evaluate(trained, table_of(rows, tmp_path / "t.csv"), report=tmp_path / "new/r.html")
    model, texts = qp.load(trained), list(dict.fromkeys(row["caption"] for row in rows))
    names = np.array([Path(row["image"]).name for row in rows])
    likeness = (model.encode_texts(texts) @ model.encode_images([row["image"] for row in rows]).T).numpy()
    right = np.array([[row["caption"] == text for row in rows] for text in texts])
    for part, scores, flags in zip(
        Page(tmp_path / "new/r.html").source.split("<h2>Worst")[1:],
        (likeness, likeness.T),
        (right, right.T),
        strict=True,
    ):
        order = np.argsort(-scores, 1)
        ranks = np.take_along_axis(flags, order, 1).argmax(1) + 1
        assert (
            list(map(int, re.findall(r"right answer has rank (\d+)", part)))
            == sorted(ranks[ranks > 1], reverse=True)[:20]
        )
        worst, first = ranks.argmax(), part.split("</article>")[0]
        answers = [order[worst, ranks[worst] - 1], *order[worst, : min(5, ranks[worst] - 1)]]
        shown_images, shown_texts = re.findall(r'alt="(.*?)"', first), re.findall(r"<p>.*?<bdi>(.*?)</bdi>", first)
        if scores is likeness:
            assert (shown_texts, shown_images) == ([texts[worst]], names[answers].tolist())
        else:
            assert (shown_images, shown_texts) == ([names[worst]], [texts[at] for at in answers])


def test_the_report_stands_alone_is_bounded_and_keeps_text_as_text(trained, records, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(report, "MOST_ROWS", 15)
    photo = tmp_path / '"><b>.png'
    Image.effect_noise((900, 700), 80).save(photo)
    rows = [
        {
            "image": photo if n == 0 else record["image"],
            "caption": f"{MARKUP} {n} " * 50,
            MARKUP: f"\x1b[2J{n}\n{MARKUP}",
        }
        for n, record in enumerate(records[:18])
    ]
    words = ["evaluate", trained.path, table_of(rows, tmp_path / "t.csv"), "--report", tmp_path / "r.html"]
    assert cli(*words)[0] == 0
    code, out, _ = cli(*words, "--by", MARKUP, "--against", shutil.copytree(UNTRAINED, tmp_path / "<i>"))
    assert (code, "\x1b" in out, out.count("\\x1b[2J")) == (0, False, 18)
    page = Page(tmp_path / "r.html")
    assert MARKUP in page.text and "The first 15 of 18" in page.text and "with the other model rank" in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "b", "i", "a", "link"}
    assert max(map(len, re.findall(r"<bdi>(.*?)</bdi>", page.source))) < 600
    for picture in (attributes for tag, attributes in page.tags if tag == "img"):
        assert set(picture) == {"src", "alt"}
        content = base64.b64decode(picture["src"].removeprefix("data:image/jpeg;base64,"), validate=True)
        assert max(Image.open(io.BytesIO(content)).size) <= 160
    assert photo.name in page.text
