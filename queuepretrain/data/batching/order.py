"""Which samples each step sees: a function of the seed and the step, so that a resumed run sees the same."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np


@lru_cache(maxsize=32)
def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def rows_of_step(step: int, batch_size: int, count: int, seed: int) -> list[int]:
    """Batches run on across epochs, so all are full and each row is seen once an epoch."""
    places = (divmod(place, count) for place in range(step * batch_size, (step + 1) * batch_size))
    return [int(_permutation(count, seed, epoch)[place]) for epoch, place in places]


class Part(NamedTuple):
    """One source's rows."""

    start: int
    count: int  # type: ignore[assignment]
    share: float


class Mixture:
    """Sources take turns by their shares, and each goes through its own epochs.

    `shuffle_first(place, seed, epoch)` orders the first source, if one permutation of it would be too large.
    """

    TURNS = 1000

    def __init__(self, parts: Sequence[Part], shuffle_first: Callable[[int, int, int], int] | None = None) -> None:
        self.parts, self.shuffle_first = parts, shuffle_first
        self.turns = [max(1, round(part.share * self.TURNS)) for part in parts]
        self.cycle = sorted(((n + 0.5) / turns, part, n) for part, turns in enumerate(self.turns) for n in range(turns))

    def rows_of_step(self, step: int, batch_size: int, seed: int) -> list[int]:
        rows = []
        for place in range(step * batch_size, (step + 1) * batch_size):
            cycles, turn = divmod(place, len(self.cycle))
            _, number, nth = self.cycle[turn]
            start, count, _ = self.parts[number]
            epoch, within = divmod(cycles * self.turns[number] + nth, count)
            if number == 0 and self.shuffle_first:
                rows.append(start + self.shuffle_first(within, seed, epoch))
            else:
                rows.append(start + int(_permutation(count, seed + number, epoch)[within]))
        return rows
