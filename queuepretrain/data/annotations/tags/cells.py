"""A cell that holds a list of labels: as a list, as one that was printed, or as text with a mark between them."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from queuepretrain.data.annotations.class_names import ClassNames, plainly
from queuepretrain.data.skips import Skips
from queuepretrain.data.tables.columns import QUOTED, text_cell
from queuepretrain.errors import UserError

MARKS = ("|", ";", "\n", "\t", ",")  # the first that a set uses parts its labels, so names may hold the later ones
WEAK_MARKS = ("/", "+", "&")  # as often part of a name
BRACKETS = ("[]", "()", "{}")
FLAG = re.compile(r"[01](\.0*)?|true|false", re.IGNORECASE)

Cell = str | list[str]  # a text is yet to be split


def opened_cell(value: object, source: object) -> Cell:
    """Lists, also those that pandas, NumPy or Label Studio wrote into a text, become lists."""
    match value:
        case {"choices": choices}:
            return opened_cell(choices, source)
        case list() | tuple() | set():
            items = [opened_cell(item, source) for item in value]
            return [name for item in items for name in ([item] if isinstance(item, str) else item) if name]
        case dict() | bytes():
            raise UserError(f"{source}: a cell holds {str(value)[:80]}, where labels are expected")
        case str() if value.strip()[:1] + value.strip()[-1:] in BRACKETS:
            return _printed(value.strip(), source)
    if hasattr(value, "tolist"):  # an array in a data frame
        return opened_cell(value.tolist(), source)
    return text_cell(value)


def _printed(text: str, source: object) -> Cell:
    inside = text[1:-1].strip()
    try:
        if text[0] == "{" and ":" in QUOTED.sub("", inside):
            return opened_cell(ast.literal_eval(text), source)
        if not re.sub(r"np\.str_|[(),\s]", "", QUOTED.sub("", inside)):  # NumPy prints no commas
            return opened_cell([ast.literal_eval(name) for name in QUOTED.findall(inside)], source)
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        raise UserError(f"{source}: the cell {text[:80]} is not a whole list") from None
    if text[0] == "(":  # a name in brackets
        return text
    return _split(inside, "," if "," in inside or re.search(r"[^\d.\s]", inside) else " ")


def splitter(
    texts: set[str], classes: Sequence[str] | None, source: object, skips: Skips
) -> Callable[[str], list[str]]:
    """What parts the labels in each of a set's `texts`. Where the classes are known, they decide."""
    mark = next((mark for mark in MARKS if any(mark in text for text in texts)), None)
    if classes:
        names = ClassNames(classes)
        return lambda text: _into_known(text, names) or _split(text, mark or " ")
    mark = mark or _weak_mark(texts) or " "
    if mark == " ":
        _refuse_names_of_two_words(texts, source)
    else:
        _refuse_a_stray_mark(texts, mark, source)
    if example := min((text for text in texts if len(_split(text, mark)) > 1), key=_by_length, default=None):
        skips.note(f"labels are parted by {mark!r}, so '{example[:80]}' is {len(_split(example, mark))} labels")
    return lambda text: _split(text, mark)


def _by_length(text: str) -> tuple[int, str]:
    return len(text), text


def _split(text: str, mark: str) -> list[str]:
    return [name for piece in (plainly(text) if mark == " " else text).split(mark) if (name := piece.strip())]


def _into_known(text: str, names: ClassNames) -> list[str] | None:
    ways = ([text], *(_split(text, mark) for mark in (*MARKS, *WEAK_MARKS, " ")))
    return next((pieces for pieces in ways if all(names.find(piece) is not None for piece in pieces)), None)


def _weak_mark(texts: set[str]) -> str | None:
    """One that joins labels which also stand alone."""
    for mark in WEAK_MARKS:
        if any(mark in text and texts.issuperset(_split(text, mark)) for text in texts):
            return mark
    return None


def _refuse_a_stray_mark(texts: set[str], mark: str, source: object) -> None:
    """One cell typed with another mark must not turn every other list into a class of its own."""
    labels = {label for text in texts for label in _split(text, mark)}
    marked = [text for text in texts if mark in text]
    for other in (*MARKS, " "):
        lists = [label for label in labels if other in label and labels.intersection(_split(label, other))]
        if len(lists) >= len(marked) or any(other != " " and labels.issuperset(_split(one, other)) for one in lists):
            raise UserError(
                f"{source} parts labels in two ways, as in {min(marked)[:80]!r} and {min(lists)[:80]!r}. Use one mark, "
                "or list the classes in data.classes"
            )


def _refuse_names_of_two_words(texts: set[str], source: object) -> None:
    cells = [_split(text.casefold(), " ") for text in sorted(texts)]
    uses = Counter(word for words in cells for word in words)
    for (first, second), together in Counter(pair for words in cells for pair in pairwise(words)).items():
        if together == uses[first] == uses[second] and not (first + second).isdecimal():
            raise UserError(
                f"{source}: '{first} {second}' may be one label or two. Put | between labels, or list the classes in "
                "data.classes"
            )


def are_vectors(cells: Sequence[list[str]]) -> bool:
    """Whether each is a 0 or a 1 for every class, and not a list of the classes' numbers."""
    lengths = {len(cell) for cell in cells if cell}
    return len(lengths) == 1 and min(lengths) > 1 and all(map(FLAG.fullmatch, {item for c in cells for item in c}))


def set_in(vector: list[str]) -> list[int]:
    return [place for place, item in enumerate(vector) if item[0] in "1tT"]
