"""The scores of boxes, labels and masks against other libraries', and what a report makes of the mistakes."""

import numpy as np
import pytest
import torch
from torchmetrics.detection import MeanAveragePrecision
from torchmetrics.functional import classification as reference

from queuepretrain.inference.evaluation import confusion
from queuepretrain.inference.evaluation.confusion import confusion_of
from queuepretrain.metrics import vision
from queuepretrain.metrics.boxes import BoxScorer, TrueBoxes
from queuepretrain.metrics.ranking import best_threshold
from queuepretrain.metrics.tags import TagScorer
from queuepretrain.metrics.vision import MaskScorer

CLASSES = ["a", "b", "c", "nowhere"]


def guesses(boxes, labels, scores):
    boxes = torch.tensor(boxes, dtype=torch.float).view(-1, 4)
    return {"boxes": boxes, "labels": torch.tensor(labels, dtype=torch.long), "scores": torch.tensor(scores)}


def random_boxes(seed):
    """Crowded, with crowds, repeats, tied scores and empty images."""
    chance, images = np.random.default_rng(seed), []
    for count in [*chance.integers(1, 8, 10), 0]:
        corners = chance.integers(0, 20, (count, 2))
        boxes = np.concatenate([corners, corners + chance.integers(12, 20, (count, 2))], 1).astype(np.float32)
        truth = TrueBoxes(boxes, chance.integers(0, 3, count), chance.random(count) < 0.15)
        near = chance.integers(0, count or 1, chance.integers(0, 12) if count else 0)
        labels = np.where(chance.random(len(near)) < 0.8, truth.labels[near], 2)
        moved = boxes[near] + chance.integers(-2, 3, (len(near), 4))
        images.append((guesses(moved, labels, chance.integers(1, 10, len(near)) / 10), truth))
    return images


def random_tags(seed):
    chance = np.random.default_rng(seed)
    flags = chance.random((11, 4)) < [0.6, 0.4, 0.3, 0]
    chances = torch.tensor((0.3 * flags + 0.6 * chance.random((11, 4)) + 0.06).round(1))
    return list(zip(chances, map(np.flatnonzero, flags), strict=True))


def scorer_of(kind, images, min_score=0.45):
    scorer = kind(CLASSES, min_score)
    scorer.update(*zip(*images, strict=True))
    return scorer


@pytest.mark.parametrize("seed", range(6))
def test_map_of_boxes_is_cocos(seed):
    # Its own default levels are rounded to float32, where COCO's are not.
    levels = {"iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(), "rec_thresholds": np.linspace(0, 1, 101).tolist()}
    images, metric = random_boxes(seed), MeanAveragePrecision(class_metrics=True, backend="pycocotools", **levels)
    for found, truth in images:
        boxes, labels, crowds = map(torch.from_numpy, truth)
        metric.update([found], [{"boxes": boxes, "labels": labels, "iscrowd": crowds.long()}])
    ours, theirs = scorer_of(BoxScorer, images).compute(), metric.compute()
    for name in ("map", "map_50", "map_75"):
        assert 0 < ours[name] == pytest.approx(float(theirs[name]), abs=1e-6)
    assert list(ours["per_class"].values()) == pytest.approx(theirs["map_per_class"].tolist(), abs=1e-6)


def test_the_scores_of_labels_are_torchmetrics():
    scorer = scorer_of(TagScorer, random_tags(0))
    ours, (chances, flags) = scorer.compute(), map(torch.from_numpy, scorer.arrays())
    each = reference.multilabel_average_precision(chances[:, :3], flags[:, :3].long(), 3, "none")
    assert [*ours["per_class"].values(), ours["map"]] == pytest.approx([*each.tolist(), float(each.mean())])
    for name, score in (("f1", "f1_score"), ("precision", "precision"), ("recall", "recall")):
        assert ours[name] == pytest.approx(getattr(reference, f"multilabel_{score}")(chances, flags, 4, 0.45, "micro"))
    assert ours["exact_match"] == pytest.approx(reference.multilabel_exact_match(chances, flags, 4, 0.45))


def test_the_scores_of_masks_are_torchmetrics(monkeypatch):
    monkeypatch.setattr(vision, "PIXELS_AT_ONCE", 50)
    truths = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), (6, 8, 4)).repeat(2, 2)
    found, scorer = (
        torch.randint(4, (6, 8, 2)).repeat_interleave(4, 2),
        MaskScorer([*CLASSES[:3], "guessed", "nowhere"]),
    )
    scorer.update(list(found.byte()), list(truths))
    arguments = found, torch.from_numpy(truths).long(), 5
    np.testing.assert_array_equal(scorer.confusion, reference.multiclass_confusion_matrix(*arguments, ignore_index=255))
    each, ours = reference.multiclass_jaccard_index(*arguments, "none", 255), scorer.compute()
    assert [*ours["per_class"].values(), ours["miou"]] == pytest.approx([*each[:3].tolist(), float(each[:4].mean())])
    assert ours["pixel_accuracy"] == pytest.approx((found.numpy() == truths).sum() / (truths != 255).sum())


@pytest.mark.parametrize(("kind", "make"), [(BoxScorer, random_boxes), (TagScorer, random_tags)])
def test_a_group_or_a_resample_scores_as_those_images_would(kind, make):
    images, times = make(1), np.array([2, 0, 1, 3, 0, 0, 1, 1, 0, 2, 1])
    if kind is BoxScorer:  # COCO ranks tied boxes by their images' order, which copies would change
        images = [(found | {"scores": torch.rand(len(found["scores"]))}, truth) for found, truth in images]
    tally, chosen = scorer_of(kind, images).tally(), np.flatnonzero(times)
    assert tally.select(chosen).scores() == pytest.approx(
        scorer_of(kind, [images[at] for at in chosen]).tally().scores()
    )
    drawn = {name: scores[0] for name, scores in tally.resampler(np.arange(11))(times[None].astype(float)).items()}
    assert drawn == pytest.approx(scorer_of(kind, [images[at] for at in np.arange(11).repeat(times)]).tally().scores())


@pytest.mark.parametrize(("kind", "make"), [(BoxScorer, random_boxes), (TagScorer, random_tags)])
def test_no_threshold_has_a_higher_f1_than_the_chosen_one(kind, make):
    images = make(2)
    tried = [scorer_of(kind, images, threshold).compute()["f1"] for threshold in np.arange(0.05, 1, 0.1)]
    assert scorer_of(kind, images, None).compute()["f1"] == max(tried) > min(tried)
    assert best_threshold(np.array([0.9, 0.7, 0.1]), np.array([True, True, False]), 2) == pytest.approx(0.4)
    assert best_threshold(np.array([0.9]), np.array([False]), 2) is None


def test_a_box_is_right_mistaken_missed_or_on_nothing():
    boxes = np.array([[0, 0, 9, 9]], np.float32) + 20 * np.arange(6)[:, None]
    truth = TrueBoxes(boxes[:5], np.array([0, 0, 1, 1, 2]), np.arange(5) == 4)
    found = guesses(boxes[[0, 0, 1, 2, 4, 5]], [0, 0, 1, 1, 2, 2], [0.9, 0.8, 0.9, 0.1, 0.9, 0.9])
    pairs = scorer_of(BoxScorer, [(found, truth)]).images[0].confusions(0.45, 4)
    matrix = confusion_of(*pairs.T, CLASSES, "objects", nothing=("none", "missed"))
    assert (matrix.rows, matrix.columns) == (["a", "b", "none"], ["a", "b", "c", "missed"])
    assert matrix.counts.tolist() == [[1, 1, 0, 0], [0, 0, 0, 2], [1, 0, 1, 0]]


def test_a_large_matrix_keeps_the_most_confused_classes(monkeypatch):
    monkeypatch.setattr(confusion, "MOST_CLASSES", 2)
    truths, found = np.array([[0, 0]] * 9 + [[3, 1]] * 2 + [[2, 1], [1, 1]]).T
    matrix = confusion_of(truths, found, CLASSES, "images")
    assert matrix.rows == matrix.columns == ["b", "nowhere", "(others)"]
    assert matrix.counts.tolist() == [[1, 0, 0], [2, 0, 0], [1, 0, 9]]
