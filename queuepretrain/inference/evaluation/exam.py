"""A data set that is ready to score a model, and what comes of scoring one. Q queries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from queuepretrain.data.refs import ImageFile
from queuepretrain.inference.drawing import Colour
from queuepretrain.inference.loaded import LoadedModel
from queuepretrain.metrics.tallies import Tally

WORST_SHOWN, FOUND_SHOWN = 20, 5

Groups = dict[str, np.ndarray]  # by name, the numbers of each one's rows


class Item(NamedTuple):
    """A query or an answer: a text, or an image with a text beneath it."""

    text: str
    image: ImageFile | None = None
    score: float | None = None
    picture: Image.Image | None = None  # shown in the image's place, and larger


class Miss(NamedTuple):
    number: int  # among the queries
    query: Item
    right: Sequence[Item] = ()
    found: Sequence[Item] = ()


class Misses(NamedTuple):
    title: str
    worst: list[Miss]
    legend: Mapping[str, Colour] = {}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Confusion(NamedTuple):
    note: str
    rows: list[str]
    columns: list[str]
    counts: np.ndarray  # [rows, columns]
    are_right: np.ndarray  # a flag for each count
    as_shares: bool  # of its row, where the counts are too large to read
    title: str = "Confusion matrix"


Section = Misses | Table | Confusion  # of a report


class Detail(NamedTuple):
    """What is wanted beside the scores."""

    queries: bool  # for groups, comparisons and the ranks in a report
    mistakes: bool  # a report's sections


EVERYTHING = Detail(queries=True, mistakes=True)


@dataclass(frozen=True)
class Queries:
    """How a model did on each query, and how the queries follow from the data's rows."""

    tally: Tally
    scored: np.ndarray  # a flag for each row: its image could be read
    of_row: np.ndarray  # [scored rows, 1 or 2]: the queries that each gives
    find_clusters: Callable[[], np.ndarray]  # only a comparison needs them
    ranks: np.ndarray | None = None  # [Q]: of the right answer, from 1

    @classmethod
    def one_a_row(
        cls, tally: Tally, scored: np.ndarray, image_ids: Callable[[], np.ndarray], ranks: np.ndarray | None = None
    ) -> "Queries":
        return cls(tally, scored, np.arange(scored.sum())[:, None], lambda: image_ids()[scored], ranks)

    @cached_property
    def clusters(self) -> np.ndarray:
        """[Q]: queries with one number are not independent."""
        return self.find_clusters()

    def in_groups(self, groups: Groups) -> Groups:
        """Each group's queries. One with no readable image is left out."""
        places = np.cumsum(self.scored) - 1
        found = {}
        for name, rows in groups.items():
            scored = rows[self.scored[rows]]
            queries = self.of_row[places[scored]]
            found[name] = np.unique(queries)
        return {name: queries for name, queries in found.items() if len(queries)}


@dataclass(frozen=True)
class Outcome:
    """It holds no model and no vectors."""

    scores: dict[str, Any]
    queries: Queries | None = None  # None if they are not wanted, or the scores do not follow from them
    sections: list[Section] = field(default_factory=list)


class Exam(Protocol):
    """Making one reads the data and refuses what is wrong with it. Nothing is encoded until `score`."""

    groups: Groups | None

    def score(self, model: LoadedModel, detail: Detail = EVERYTHING) -> Outcome: ...


def worst_first(ranks: np.ndarray, ties: np.ndarray | None = None) -> list[int]:
    """The queries to show: those whose right answer came last, and among equals those with the highest `ties`."""
    order = np.lexsort([-ranks] if ties is None else [-ties, -ranks])[:WORST_SHOWN]
    return order[ranks[order] > 1].tolist()
