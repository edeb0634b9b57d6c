import csv
import itertools
import json
from collections import Counter, defaultdict

import numpy as np
import pyarrow
import pytest
import torch
from annotated_scenes import write_classes
from click_logs import HEADER, write_csv, write_log
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import queuepretrain as qp
from queuepretrain.data.splits import read_splits
from queuepretrain.metrics.neighbours import neighbour_scores

LOG = [
    ["secret1", "Red shoe", "", "a.jpg", "1"],
    ["secret2", "red  SHOE ", "", "a.jpg", "true"],
    ["secret1", "Red shoe", "", "b.jpg", "yes"],
    ["secret1", "Red shoe", "", "c.jpg", "0"],
    ["secret1", "Red shoe", "", "b.jpg", "no"],
    ["secret2", "red shoe", "", "b.jpg", "FALSE"],
    ["secret3", "", "a.jpg", "c.jpg", "Y"],
    ["secret3", "", "a.jpg", "b.jpg", ""],
    ["secret3", "", "a.jpg", "a.jpg", "0"],
    ["secret4", "", "c.jpg", "a.jpg", "0"],
    ["secret4", "", "c.jpg", "a.jpg", "0"],
    ["secret5", '=1+1, 27" wide', "", "c.jpg", "1.0"],
]
BY_HAND = {("a.jpg", "b.jpg"): [1 / 3, 0, 1, 3, 0, 0], ("a.jpg", "c.jpg"): [0, 0.5, 0, 2, 1, 2]}


def read_csv(path):
    return list(csv.reader(path.read_text().splitlines()))[1:]


def rates(log, **options):
    qp.count_clicks(log, log.parent / "pairs.csv", **options)
    return {tuple(row[:2]): list(map(float, row[2:])) for row in read_csv(log.parent / "pairs.csv")}


def test_the_rates_equal_a_hand_count(tmp_path, cli):
    log = write_csv(tmp_path / "log.csv", [HEADER, *LOG])
    assert json.loads(cli("data", "clicks", log, "--out", tmp_path / "pairs.csv", "--json")[1])["searches"] == 5
    assert rates(log) == BY_HAND | {("a.jpg", "b.jpg"): [1 / 3, 0, 1, 3, 0, 1]}
    assert read_csv(tmp_path / "pairs.queries.csv") == [
        ["'=1+1, 27\" wide", "c.jpg", "1", "1"],
        ["red shoe", "a.jpg", "2", "2"],
        ["red shoe", "b.jpg", "1", "2"],
    ]
    assert "no text column" in cli("pretrain", "micro", f"data.train={log}", f"out={tmp_path}/run")[2]
    assert "secret" not in "".join(path.read_text() for path in tmp_path.glob("pairs*"))
    assert rates(log, min_showings=2) == BY_HAND
    assert rates(log, unclicked=True)["b.jpg", "c.jpg"] == [0, 0, 0, 2, 0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "pairs.csv", "pairs.queries.csv"]


def test_a_log_as_it_is_really_saved(tmp_path):
    shouted, records = (
        [name.upper().replace("_", " ") for name in HEADER],
        [dict(zip(HEADER, r, strict=True)) for r in LOG],
    )
    title = [["Clicks, week 3"], [], shouted, *LOG[:4], [""] * 5, ["  "], shouted, *LOG[4:]]
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({k: v for k, v in r.items() if v}) for r in records))
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "log [1].parquet")
    logs = [
        (write_csv(tmp_path / "a.csv", title, delimiter=";", encoding="utf-8-sig"), {}),
        (write_csv(tmp_path / "b.tsv", [HEADER, *LOG], delimiter="\t", encoding="utf-16"), {"encoding": "utf-16"}),
        (
            write_csv(tmp_path / "c.csv", [['s"; --', *HEADER[1:4], "hit"], *LOG]),
            {"search_id_column": 's"; --', "clicked_column": "hit"},
        ),
        (tmp_path / "log.jsonl", {}),
        (tmp_path / "log [1].parquet", {}),
    ]
    for log, options in logs:
        assert rates(log, min_showings=2, **options) == BY_HAND, log.name


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,q,,a.jpg,maybe", "maybe"),
        (",q,,a.jpg,1", "no search id"),
        ("1,q,,a.jpg,1\n1,other,,b.jpg,1", "several queries"),
        ("1,red, blue,,a.jpg,1\n", "line"),
        ('1,"open,,a.jpg,1\n2,27",,b.jpg,1', "quote"),
        ("", "no rows"),
        ("".join(f"1,q,,{n}.jpg,0\n" for n in range(2001)), "limit is 2000"),
    ],
    ids=range(7),
)
def test_a_bad_log_is_explained_and_writes_nothing(tmp_path, rows, message):
    (tmp_path / "log.csv").write_text(f"{','.join(HEADER)}\n{rows}")
    with pytest.raises(qp.UserError, match=message):
        qp.count_clicks(tmp_path / "log.csv", tmp_path / "pairs.csv")
    with pytest.raises(qp.UserError, match=r"overwritten|is empty"):
        qp.count_clicks(tmp_path / "log.csv", tmp_path / "log.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from("abcde"), st.booleans()), min_size=1, max_size=60))
def test_the_rates_equal_a_count_in_python(tmp_path_factory, rows):
    shown, counts = defaultdict(dict), defaultdict(Counter)
    for search, image, clicked in rows:
        shown[search][image] = shown[search].get(image, False) or clicked
    for search, results in shown.items():
        for a, b in itertools.combinations(sorted(results), 2):
            counts[a, b].update({0: results[a] and results[b], 1: 1})
        for image in results.keys() - {"abcdeabc"[search]}:
            counts[tuple(sorted((image, "abcdeabc"[search])))].update({2: results[image], 3: 1})
    log = [HEADER, *([search, "", "abcdeabc"[search], image, clicked] for search, image, clicked in rows)]
    expected = {
        pair: [n[0] / max(n[1], 1), n[2] / max(n[3], 1), *map(n.__getitem__, range(4))] for pair, n in counts.items()
    }
    assert rates(write_csv(tmp_path_factory.mktemp("log") / "log.csv", log), unclicked=True) == expected


@pytest.mark.parametrize(("distance", "expected"), [("euclidean", 3 * 2**0.5 / 2), ("cosine", 1.5)])
def test_the_distance_is_weighted_and_has_a_gradient_at_zero(distance, expected):
    first = torch.tensor([[1.0, 0], [1, 0]], requires_grad=True)
    loss = qp.click_distance(first, torch.eye(2), torch.tensor([5.0, 3]), distance)
    loss.backward()
    assert loss.item() == pytest.approx(expected)
    assert first.grad[0].tolist() == [0, 0]


def test_linked_images_are_not_negatives_on_either_side():
    vectors, ids = torch.eye(4)[:2], torch.tensor([[1, 2], [2, 3]])
    assert qp.QueueInfoNCE(4, 0, both_images=True)(vectors, vectors, ids) == 0
    assert qp.QueueInfoNCE(4, 0)(vectors, vectors, ids) > 0


@given(st.integers(0, 99))
def test_neighbour_scores_equal_a_count(seed):
    torch.manual_seed(seed)
    vectors, labels = torch.nn.functional.normalize(torch.randn(12, 3)), torch.arange(12) % 3
    scores, hits, ordered = vectors @ vectors.T, [], []
    for a in range(12):
        others = sorted((b for b in range(12) if b != a), key=lambda b: -scores[a, b])
        hits.append(Counter(labels[others[:5]].tolist()).most_common(1)[0][0] == a % 3)
        ordered += [scores[a, p] > scores[a, n] for p in others for n in others if p % 3 == a % 3 != n % 3]
    assert neighbour_scores(vectors, labels) == pytest.approx(
        {"knn_accuracy": np.mean(hits), "triplet_accuracy": np.mean(ordered)}
    )


@pytest.mark.parametrize("value", [0.5, torch.nan])
def test_collapsed_embeddings_have_no_neighbours(value):
    assert neighbour_scores(torch.full((20, 4), value), torch.arange(20) % 2) == {
        "knn_accuracy": 0,
        "triplet_accuracy": 0,
    }


def test_a_log_and_its_precomputed_pairs_train_alike(small, scenes, trained, tmp_path):
    log = write_log(scenes, tmp_path / "log.csv", words=True)
    qp.count_clicks(log, tmp_path / "elsewhere/pairs.csv")
    mixed = small | {"data.sources.captions.path": scenes / "train.csv", "data.val": None, "init": trained}
    runs = [
        qp.pretrain("clicks_micro", **mixed | {"data.train": source}, out=tmp_path / f"run{number}")
        for number, source in enumerate([log, tmp_path / "elsewhere/pairs.csv"])
    ]
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1
    assert runs[0].history()[0]["train/click_distance"] > 0
    splits = read_splits(qp.pretrain_config("clicks_micro", **mixed | {"data.train": log, "init": None}))
    assert not set(splits.val.images) & {*splits.train.images, *splits.links.images}


@pytest.mark.parametrize(
    "tower", [{}, {"image.model": "resnet10t", "image.options": {}, "train.steps": 30}], ids=["deit", "resnet"]
)
def test_a_log_without_text_groups_what_is_clicked_together(small, scenes, tmp_path, tower):
    data = {"data.train": write_log(scenes, tmp_path / "log.csv", words=False), "data.val": None, "train.steps": 60}
    run = qp.pretrain("clicks_micro", **small | data | {"train.lr": 2e-3} | tower, out=tmp_path / "run")
    scores = qp.evaluate(run, write_classes(tmp_path / "classes", 60, 1))
    assert min(scores["knn_accuracy"], scores["triplet_accuracy"]) > 0.95
    assert run.history()[-1]["train/spread"] > 0.1
    with pytest.raises(qp.UserError, match="images only"):
        qp.load(run).encode_texts("red")


def test_precomputed_rates_weigh_by_their_coefficients_and_showings(scenes, tmp_path):
    a, b, c = (scenes / f"train/{n:05}.png" for n in range(3))
    rows = [
        ["Image A", "Image B", "co_click_rate", "similar_click_rate", "co_showings"],
        [a, b, "0,5", "", "1.200"],
        [a, c, "100%", "0,25", 0],
    ]
    data = {"train": write_csv(tmp_path / "pairs.csv", rows, delimiter=";")}
    links = read_splits(
        qp.pretrain_config("clicks", data=data, clicks={"similar_click": 3, "prior_showings": 1200})
    ).links
    assert links.weights.tolist() == [1, 3]
