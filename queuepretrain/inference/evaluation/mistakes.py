"""What the report shows of a tagger's, a detector's or a segmenter's mistakes. Queries are the scored images."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.data.refs import ImageFile
from queuepretrain.inference.drawing import colour_of
from queuepretrain.inference.evaluation.confusion import confusion_of
from queuepretrain.inference.evaluation.exam import FOUND_SHOWN, Item, Miss, Misses, Section, Table, worst_first
from queuepretrain.inference.evaluation.pictures import VOID, View
from queuepretrain.metrics.boxes import BoxScorer, Judged
from queuepretrain.metrics.tags import TagScorer
from queuepretrain.metrics.vision import MaskScorer
from queuepretrain.tasks.tiles.grid import Extent

FOUND, MISSED, WRONG = (60, 200, 90), (255, 190, 0), (255, 80, 80)
BOX_LEGEND = {"found": FOUND, "missed": MISSED, "wrong": WRONG}
MOST_POINTS = 2**18  # of a mask, that are searched for its worst tile
LABELS_SHOWN = 2 * FOUND_SHOWN

Viewer = Callable[[int, np.ndarray], View]  # from a query and the points of its mistakes


def tag_mistakes(scorer: TagScorer, images: Sequence[ImageFile]) -> list[Section]:
    (chances, flags), min_score, names = scorer.arrays(), scorer.min_score(), scorer.classes
    given = chances >= min_score
    missed, added = flags & ~given, given & ~flags
    outcomes = [(flags & given).sum(0), missed.sum(0), added.sum(0), (~flags & ~given).sum(0)]
    counts = np.stack(outcomes, 1)
    rows = []
    for label in np.argsort(-counts[:, 1:3].sum(1), kind="stable"):
        instead = added[missed[:, label]].sum(0)
        swap = f"{names[instead.argmax()]} ({instead.max()})" if instead.any() else ""
        rows.append([names[label], *map(str, counts[label]), swap])
    header = ["label", "found", "missed", "wrongly given", "rightly left out", "most often given instead"]

    def items(query: int, chosen: np.ndarray, order: np.ndarray) -> list[Item]:
        labels = order[chosen[order]][:LABELS_SHOWN]
        marks = [" (missed)" if missed[query, at] else " (wrong)" if added[query, at] else "" for at in labels]
        found = [
            Item(names[at] + mark, score=float(chances[query, at])) for at, mark in zip(labels, marks, strict=True)
        ]
        return found or [Item("(no label)")]

    worst, errors = [], missed | added
    for query in worst_first(errors.sum(1) + 1, (np.abs(chances - min_score) * errors).sum(1)):
        order = np.lexsort([-chances[query], ~errors[query]])
        right, found = (items(query, chosen[query], order) for chosen in (flags, given))
        worst.append(Miss(query, Item("", images[query]), right, found))
    return [
        Table(f"Confusion of each label, at a score of {min_score:.2f}", header, rows),
        Misses("Worst images", worst),
    ]


def box_mistakes(scorer: BoxScorer, images: Sequence[ImageFile], view: Viewer) -> list[Section]:
    min_score, names = scorer.min_score(), scorer.classes
    truths, guesses = np.concatenate([image.confusions(min_score, len(names)) for image in scorer.images]).T
    confusion = confusion_of(truths, guesses, names, "objects", nothing=("(nothing there)", "(missed)"))
    note = f"{confusion.note} A box counts from a score of {min_score:.2f} and an overlap of 0.5."
    errors = np.array([sum(map(len, image.at(min_score)[1:])) for image in scorer.images])
    worst = [
        _box_miss(query, images[query], scorer.images[query], scorer, min_score, view)
        for query in worst_first(errors + 1)
    ]
    return [confusion._replace(note=note), Misses("Worst images", worst, BOX_LEGEND)]


def _box_miss(query: int, image: ImageFile, judged: Judged, scorer: BoxScorer, min_score: float, view: Viewer) -> Miss:
    (right, wrong, missed), truth = judged.at(min_score), judged.truth
    lost = [scorer.classes[label] for label in truth.labels[missed]]
    false = [scorer.classes[label] for label in judged.labels[wrong]]
    mistaken = [truth.boxes[missed], judged.boxes[wrong]]
    centres = np.concatenate(mistaken).reshape(-1, 2, 2).mean(1)
    shown = view(query, centres)
    true = shown.with_boxes([(truth.boxes[judged.partners[right]], [], FOUND), (truth.boxes[missed], lost, MISSED)])
    found = shown.with_boxes([(judged.boxes[right], [], FOUND), (judged.boxes[wrong], false, WRONG)])
    summary = Item(f"{len(right)} found, {len(missed)} missed, {len(wrong)} wrong{shown.remark}")
    return Miss(
        query,
        summary,
        [Item(_listed("missed", lost), image, picture=true)],
        [Item(_listed("wrong", false), image, picture=found)],
    )


def _listed(what: str, names: list[str]) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in Counter(names).most_common(FOUND_SHOWN))
    return f"{what}: {counts or 'none'}"


def mask_mistakes(
    scorer: MaskScorer, images: Sequence[ImageFile], view: Viewer, masks: Callable[[int], tuple[np.ndarray, np.ndarray]]
) -> list[Section]:
    """`masks` gives a query's true and predicted ones anew, since all of them would not fit in memory."""
    truths, guesses = np.nonzero(scorer.confusion)
    confusion = confusion_of(truths, guesses, scorer.classes, "pixels", scorer.confusion[truths, guesses])
    wrong = np.array([1 - overlaps.sum() / pixels if pixels else 0 for overlaps, _, pixels in scorer.images])
    worst, drawn = [], set()
    for query in worst_first(wrong + 1):
        truth, guess = masks(query)
        shown = view(query, _wrong_points(truth, guess))
        pair = [shown.shrunk(mask) for mask in (truth, guess)]
        drawn.update(np.unique(pair).tolist())
        right, found = ([Item("", images[query], picture=shown.with_mask(mask))] for mask in pair)
        worst.append(Miss(query, Item(f"{wrong[query]:.1%} of its pixels are wrong{shown.remark}"), right, found))
    legend = {scorer.classes[index]: colour_of(index) for index in sorted(drawn - {IGNORED})}
    if IGNORED in drawn:
        legend["(void)"] = VOID
    return [confusion, Misses("Worst images", worst, legend)]


def _wrong_points(truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    step = int(np.ceil((truth.size / MOST_POINTS) ** 0.5))
    truth, guess = truth[::step, ::step], guess[::step, ::step]
    return np.argwhere((truth != guess) & (truth != IGNORED))[:, ::-1] * step


def viewer(images: Sequence[ImageFile], sizes: Sequence[Extent], tile: Extent | None) -> Viewer:
    return lambda query, mistakes: View.of(images[query], sizes[query], tile, mistakes)
