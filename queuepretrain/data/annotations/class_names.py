"""Class names as people type them, and their indices."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from queuepretrain.data.skips import Skips
from queuepretrain.errors import UserError

LIST_MARKS = re.compile(r"[|;,+/\[\]'\"]")
RARE_IN_NAMES = re.compile(r"[|;]")
WHOLE_NUMBER = re.compile(r"^(\d+)\.0$")  # as pandas writes a column of numbers that has a gap
MIN_COMPOUND_SHARE = 0.25  # of the classes; a few names such as "orange juice" are made of other classes' names


def plainly(name: str) -> str:
    """Composed, with single plain spaces and no padding."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", "").split())


def _key(name: str) -> str:
    """What the spellings of one class share. A single letter keeps its case, which tells glyphs apart."""
    name = WHOLE_NUMBER.sub(r"\1", plainly(name))
    return name if len(name) == 1 else unicodedata.normalize("NFKC", name).casefold()


def fold_labels(labels: Sequence[str]) -> list[str]:
    """Each label in the commonest spelling of those that differ from it only in case, spacing or Unicode form."""
    uses = Counter(labels)
    usual: dict[str, str] = {}
    # Plain spellings come first, and of equally common ones the lower-case.
    ranked = sorted(uses, key=lambda name: (name == plainly(name), uses[name], name))
    for label in reversed(ranked):
        usual.setdefault(_key(label), label)
    spelling = {label: usual[_key(label)] for label in uses}
    return [spelling[label] for label in labels]


def classes_among(parts: Sequence[Sequence[str]], skips: Skips) -> list[str]:
    """Sorted, from the labels of a training part and of any validation part after it."""
    labels = [label for part in parts for label in part]
    folded = fold_labels(labels)
    if merged := sorted({(label, usual) for label, usual in zip(labels, folded, strict=True) if label != usual}):
        label, usual = merged[0]
        skips.note(f"{len(merged)} labels are other spellings of a class, as '{label}' is of '{usual}'")
    classes = sorted(set(folded))
    if untrained := sorted(set(classes) - set(folded[: len(parts[0])])):
        skips.note(f"only the validation part has the classes {', '.join(untrained)[:300]}")
    return classes


def joined_classes(lists: Sequence[Sequence[str] | None]) -> list[str]:
    """The first part's own list, and after it any class that only a later part lists."""
    classes = list(dict.fromkeys(lists[0] or []))
    for later in lists[1:]:
        known = set(map(_key, classes))
        classes += [name for name in dict.fromkeys(later or []) if _key(name) not in known]
    return classes


def share_a_class(first: Iterable[str], second: Iterable[str]) -> bool:
    return not set(map(_key, set(first))).isdisjoint(map(_key, set(second)))


def refuse_several_labels(labels: Iterable[str], source: object) -> None:
    """A table's cells may each hold a list, such as "spot mould", which would pass for a class of its own."""
    names = sorted(set(fold_labels(list(set(labels)))))
    if example := _a_list_among(names):
        raise UserError(
            f"{source}: its cells hold several labels, such as '{example}', which needs `finetune task=multilabel`. "
            "If each cell is one class, list the classes in data.classes"
        )


def _a_list_among(names: Sequence[str]) -> str | None:
    items = {name: [item.strip() for item in LIST_MARKS.split(_key(name)) if item.strip()] for name in names}
    words = {name: " ".join(items[name]).split(" ") for name in names}
    single = {parts[0] for parts in items.values() if len(parts) == 1}
    for name, parts in items.items():
        alone = [part in single for part in parts]
        if len(parts) > 1 and (any(alone) if RARE_IN_NAMES.search(name) else all(alone)):
            return name
    orders = defaultdict(set)
    for parts in words.values():
        if not any(part.isdigit() for part in parts):  # "1 2" and "2 1" may be places on a grid
            orders[frozenset(parts)].add(tuple(parts))
    reordered = [name for name, parts in words.items() if len(orders[frozenset(parts)]) > 1]
    compounds = [name for name, parts in words.items() if len(parts) > 1 and single.issuperset(parts)]
    suspects = sorted({*reordered, *compounds})
    return suspects[0] if len(suspects) >= max(2, MIN_COMPOUND_SHARE * len(names)) else None


class ClassNames:
    """Names that a list tells apart stay apart, even by case alone."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact = {name: index for index, name in enumerate(self.names)}
        if "" in self._exact:
            raise UserError(f"a class has no name: {str(self.names)[:300]}")
        if len(self._exact) < len(self.names):
            raise UserError(f"a class is listed twice in: {', '.join(self.names)[:300]}")
        self._folded = defaultdict(list)
        for index, name in enumerate(self.names):
            self._folded[_key(name)].append(index)

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        alike = self._folded.get(_key(name), [])
        return alike[0] if len(alike) == 1 else None

    def index(self, name: str, file: object) -> int:
        index = self.find(name)
        if index is None:
            raise UserError(f"{file}: unknown label '{name}'. The classes are: {', '.join(self.names)[:300]}")
        return index
