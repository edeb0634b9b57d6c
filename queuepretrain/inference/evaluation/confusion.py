"""Which classes are taken for which, cut down to what fits on a page."""

from collections.abc import Sequence

import numpy as np

from queuepretrain.inference.evaluation.exam import Confusion

MOST_CLASSES = 20
OTHERS = "(others)"


def confusion_of(
    truths: np.ndarray,
    guesses: np.ndarray,
    names: Sequence[str],
    unit: str,
    counts: np.ndarray | None = None,
    nothing: tuple[str, str] = ("", ""),
) -> Confusion:
    """From pairs of classes, each of which stands for `counts` of `unit`, or for one.

    The class after the last is none at all, and `nothing` names it as a truth and as a guess.
    """
    none = len(names)
    codes, places = np.unique(truths.astype(np.int64) * (none + 1) + guesses, return_inverse=True)
    pairs, totals = np.stack(np.divmod(codes, none + 1), 1), np.bincount(places, counts).astype(np.int64)
    by_mistakes = pairs[np.lexsort([-totals, pairs[:, 0] == pairs[:, 1]])].ravel().tolist()
    present = [index for index in dict.fromkeys(by_mistakes) if index != none]
    shown = sorted(present[:MOST_CLASSES])

    place_of = np.full(none + 1, len(shown))
    place_of[[*shown, none]] = [*range(len(shown)), len(shown) + 1]
    matrix = np.zeros((len(shown) + 2,) * 2, np.int64)
    np.add.at(matrix, tuple(place_of[pairs].T), totals)
    is_class = np.arange(len(matrix)) < len(shown)
    has_row, has_column = matrix.sum(1) > 0, (matrix.sum(0) > 0) | is_class
    rows, columns = ([*(names[index] for index in shown), OTHERS, last] for last in nothing)
    are_right = np.diag(is_class)

    note = f"Each row is a true class, and shows what its {unit} were taken for."
    if len(present) > len(shown):
        note += f" These {len(shown)} of {len(present)} classes are the most confused."
    kept = np.ix_(has_row, has_column)
    return Confusion(
        note, _among(rows, has_row), _among(columns, has_column), matrix[kept], are_right[kept], counts is not None
    )


def _among(names: list[str], flags: np.ndarray) -> list[str]:
    return [name for name, flag in zip(names, flags, strict=True) if flag]
