"""A column for each class, with a 1 or another sign in the rows that have it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from queuepretrain.data.tables.columns import Table, simplify
from queuepretrain.errors import UserError

YES = {"1", "true", "yes", "y", "x", "✓", "✔"}
NO = {"0", "false", "no", "n", "-"}
BLANK = {"", "none", "nan", "<na>"}
MINUS_ONE = "-1"  # no in CelebA, and uncertain in CheXpert
MOSTLY = 0.8
NOT_CLASSES = {"split", "fold", "kfold", "isval", "isvalid", "istrain", "istest"}  # they say which part a row is in


def _sign(cell: object) -> str:
    """A number in its shortest spelling."""
    text = str(cell).strip().casefold().replace("\u2212", "-")
    with suppress(ValueError):
        return f"{float(text.replace(',', '.')):g}"
    return text


def _signs(cells: Sequence[object]) -> Counter[str]:
    """Of the cells that are not blank."""
    signs = Counter[str]()
    for cell, count in Counter(map(str, cells)).items():
        signs[_sign(cell)] += count
    return Counter({sign: count for sign, count in signs.items() if sign not in BLANK})


def flag_columns(columns: Table) -> list[str]:
    """Those that hold mostly such signs. One stray cell must not turn a class into a column of notes."""
    found = []
    for name, cells in columns.items():
        signs = _signs(cells)
        known = sum(signs[sign] for sign in (*YES, *NO, MINUS_ONE))
        if known > MOSTLY * signs.total() and simplify(name) not in NOT_CLASSES:
            found.append(name)
    return found


def flagged(columns: Table, names: Sequence[str], source: object) -> list[list[str]]:
    """For each row, those of the columns `names` that it is marked in."""
    signs = {name: _signs(columns[name]) for name in names}
    for name in names:
        if strange := sorted(signs[name].keys() - {*YES, *NO, MINUS_ONE}):
            raise UserError(
                f"{source}: column '{name}' holds '{strange[0][:50]}', which is neither 0 nor 1. Mend the cell, or "
                "name the classes' columns as data.label_column=a,b,c"
            )
    unsure = [name for name in names if signs[name][MINUS_ONE]]
    if unsure and any(signs[name]["0"] for name in names):
        raise UserError(f"{source}: column '{unsure[0]}' holds -1 where others hold 0: replace each -1 with 0 or 1")
    labels: list[list[str]] = [[] for _ in columns[names[0]]]
    for name in names:
        texts = list(map(str, columns[name]))
        yes = {text for text in set(texts) if _sign(text) in YES}
        for own, text in zip(labels, texts, strict=True):
            if text in yes:
                own.append(name)
    return labels
