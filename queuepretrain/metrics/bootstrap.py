"""How far two models' scores differ on the same queries, and how far that would move on other data like it.

Q queries, R resamples.
"""

from collections.abc import Mapping, Sequence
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
    """Ours less theirs. Whole clusters are resampled, by their numbers [Q], and both models get the same draws."""
    return mean_differences([ours], [theirs], clusters)


def mean_differences(ours: Sequence[Tally], theirs: Sequence[Tally], clusters: np.ndarray) -> dict[str, Difference]:
    """Between the mean scores of two groups of models.

    The interval is Student's t times the resamples' spread. Their percentiles are too narrow on a small set.
    """
    our_scores, their_scores = (_mean([tally.scores() for tally in group]) for group in (ours, theirs))
    values = {name: float(score - their_scores[name]) for name, score in our_scores.items()}
    samples, best = effective_samples(clusters), ours[0].best
    if samples < FEWEST_SAMPLES:
        return {name: Difference(value, None) for name, value in values.items()}
    our_draws, their_draws = (_mean([_resampled(tally, clusters) for tally in group]) for group in (ours, theirs))
    # A bootstrap's variance divides by n where an unbiased one divides by n - 1.
    widening = _student_975(samples - 1) * (samples / (samples - 1)) ** 0.5
    differences = {}
    for name, value in values.items():
        margin = widening * float(np.std(our_draws[name] - their_draws[name]))
        differences[name] = Difference(value, (max(value - margin, -best), min(value + margin, best)))
    return differences


def _mean(scores: Sequence[Mapping[str, float | np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.array([one[name] for one in scores]).mean(0) for name in scores[0]}


def _resampled(tally: Tally, clusters: np.ndarray) -> dict[str, np.ndarray]:
    """[R] for each score. The draws depend on the clusters alone."""
    numbers, cluster_of = np.unique(clusters, return_inverse=True)
    count, chance, scores_of = len(numbers), np.random.default_rng(SEED), tally.resampler(cluster_of)
    blocks, step = [], max(1, DRAWS_AT_ONCE // count)
    for start in range(0, RESAMPLES, step):
        rows = min(step, RESAMPLES - start)
        drawn = chance.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
        times = np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count)
        blocks.append(scores_of(times.astype(float)))
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _student_975(freedom: float) -> float:
    """By the Cornish-Fisher series, which is within 0.03 from 5 degrees of freedom up."""
    z = NORMAL_975
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
