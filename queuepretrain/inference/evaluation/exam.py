"""A data set that is ready to score a model, and what comes of scoring one. Q queries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from queuepretrain.data.refs import ImageFile
from queuepretrain.inference.loaded import LoadedModel
from queuepretrain.metrics.tallies import Tally

WORST_SHOWN, FOUND_SHOWN = 20, 5

Groups = dict[str, np.ndarray]  # by name, the numbers of each one's rows


class Item(NamedTuple):
    """A query or an answer: a text, or an image with a text beneath it."""

    text: str
    image: ImageFile | None = None
    score: float | None = None


class Miss(NamedTuple):
    number: int  # among the queries
    query: Item
    right: Item | None = None
    found: Sequence[Item] = ()


class Misses(NamedTuple):
    title: str
    worst: list[Miss]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


Section = Misses | Table  # of a report


@dataclass(frozen=True)
class Queries:
    """How a model did on each query, and how the queries follow from the data's rows."""

    tally: Tally
    scored: np.ndarray  # a flag for each row: its image could be read
    of_row: np.ndarray  # [scored rows, 1 or 2]: the queries that each gives
    clusters: np.ndarray  # [Q]: queries with one number are not independent
    ranks: np.ndarray | None = None  # [Q]: of the right answer, from 1

    @classmethod
    def one_a_row(
        cls, tally: Tally, scored: np.ndarray, image_ids: np.ndarray, ranks: np.ndarray | None = None
    ) -> "Queries":
        return cls(tally, scored, np.arange(scored.sum())[:, None], image_ids[scored], ranks)

    def in_groups(self, groups: Groups) -> Groups:
        """Each group's queries. One with no readable image is left out."""
        places = np.cumsum(self.scored) - 1
        found = {name: np.unique(self.of_row[places[rows[self.scored[rows]]]]) for name, rows in groups.items()}
        return {name: queries for name, queries in found.items() if len(queries)}


@dataclass(frozen=True)
class Outcome:
    """It holds no model and no vectors."""

    scores: dict[str, Any]
    queries: Queries | None = None  # None for scores that are not sums over queries
    sections: list[Section] = field(default_factory=list)


class Exam(Protocol):
    """Making one reads the data and refuses what is wrong with it. Nothing is encoded until `score`."""

    groups: Groups | None

    def score(self, model: LoadedModel) -> Outcome: ...


def worst_first(ranks: np.ndarray, ties: np.ndarray | None = None) -> list[int]:
    """The queries to show: those whose right answer came last, and among equals those with the highest `ties`."""
    order = np.lexsort([-ranks] if ties is None else [-ties, -ranks])[:WORST_SHOWN]
    return order[ranks[order] > 1].tolist()
