"""How far two models' scores differ on the same queries, and how far that would move on other data like it.

Q queries, G clusters, C counts, R resamples.
"""

from typing import NamedTuple

import numpy as np

from queuepretrain.metrics.tallies import Tally

RESAMPLES, SEED = 2000, 0
DRAWS_AT_ONCE = 2**21
FEWEST_SAMPLES = 6  # with fewer, even a win on every one of them is likelier than 5% by chance
NORMAL_975 = 1.959964


class Difference(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # at 95%; None if there are too few samples to tell


def linked_clusters(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` queries, a number that it shares with all that `pairs` [n, 2] link it to, at any remove."""
    parent = list(range(count))

    def root(query: int) -> int:
        while parent[query] != query:
            parent[query] = parent[parent[query]]
            query = parent[query]
        return query

    for first, second in zip(*pairs.T.tolist(), strict=True):
        parent[root(second)] = root(first)
    return np.array([root(query) for query in range(count)])


def effective_samples(clusters: np.ndarray) -> float:
    """Kish's count: that of the clusters if they are of one size, and near 1 if one holds nearly every query."""
    sizes = np.unique(clusters, return_counts=True)[1].astype(float)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def paired_differences(ours: Tally, theirs: Tally, clusters: np.ndarray) -> dict[str, Difference]:
    """Ours less theirs. Whole clusters are resampled, by their numbers [Q], and both models get the same draws.

    The interval is Student's t times the resamples' spread. Their percentiles are too narrow on a small set.
    """
    their_scores = theirs.scores()
    values = {name: score - their_scores[name] for name, score in ours.scores().items()}
    samples = effective_samples(clusters)
    if samples < FEWEST_SAMPLES:
        return {name: Difference(value, None) for name, value in values.items()}
    our_totals, their_totals = _resampled_totals([ours, theirs], clusters)
    our_draws, their_draws = ours.formula(our_totals), theirs.formula(their_totals)
    # A bootstrap's variance divides by n where an unbiased one divides by n - 1.
    widening = _student_975(samples - 1) * (samples / (samples - 1)) ** 0.5
    differences = {}
    for name, value in values.items():
        margin = widening * float(np.std(our_draws[name] - their_draws[name]))
        differences[name] = Difference(value, (max(value - margin, -ours.best), min(value + margin, ours.best)))
    return differences


def _resampled_totals(tallies: list[Tally], clusters: np.ndarray) -> list[np.ndarray]:
    """[R, C] for each tally."""
    numbers, cluster_of = np.unique(clusters, return_inverse=True)
    count, chance = len(numbers), np.random.default_rng(SEED)
    columns = [column for tally in tallies for column in tally.counts.T]
    sums = np.stack([np.bincount(cluster_of, column, count) for column in columns], 1)  # [G, all C]
    totals, step = [], max(1, DRAWS_AT_ONCE // count)
    for start in range(0, RESAMPLES, step):
        rows = min(step, RESAMPLES - start)
        drawn = chance.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
        times = np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count)
        totals.append(times.astype(float) @ sums)
    return np.split(np.concatenate(totals), len(tallies), 1)


def _student_975(freedom: float) -> float:
    """By the Cornish-Fisher series, which is within 0.03 from 5 degrees of freedom up."""
    z = NORMAL_975
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
