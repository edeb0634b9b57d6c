"""A run's rows as pairs and as uncaptioned images, with each source's share of the samples."""

from dataclasses import replace

import numpy as np

from queuepretrain.config.data import PairDataConfig
from queuepretrain.data.batching.order import Part
from queuepretrain.data.pairs import Pairs
from queuepretrain.data.pretraining.sets import TrainingSets
from queuepretrain.data.pretraining.uncaptioned import has_text


def by_kind(sets: TrainingSets, data: PairDataConfig) -> tuple[Pairs, list[Part], Pairs | None, list[Part]]:
    """The pairs and their parts, then the images that no row gives a caption and theirs."""
    pairs, captioned = sets.pairs, has_text(sets.pairs)
    alone = ~captioned
    if alone.any():
        alone &= ~np.isin(pairs.rows[:, 0], pairs.rows[captioned, 0])
    sources = 1 + len(data.sources)
    counts, lone_counts = (np.bincount(sets.source_of_row[kind], minlength=sources) for kind in (captioned, alone))
    starts, lone_starts = (np.cumsum([0, *kind]) for kind in (counts, lone_counts))
    if sets.stream:
        starts[0], counts[0] = starts[-1], len(sets.stream)
    totals = (counts + lone_counts).tolist()
    shares = _shares(totals, data)

    def parts(starts: np.ndarray, counts: np.ndarray) -> list[Part]:
        each = zip(starts.tolist(), counts.tolist(), totals, shares, strict=False)
        return [Part(start, count, share * (count / total)) for start, count, total, share in each if count]

    train = pairs if captioned.all() else replace(pairs, rows=pairs.rows[captioned])
    uncaptioned = replace(pairs, rows=pairs.rows[alone]) if alone.any() else None
    return train, parts(starts, counts), uncaptioned, parts(lone_starts, lone_counts)


def _shares(counts: list[int], data: PairDataConfig) -> list[float]:
    weights = [None, *(source.weight for source in data.sources.values())]
    sources = list(zip(counts, weights, strict=True))
    left = 1 - sum(weight or 0 for count, weight in sources if count)
    unweighted = sum(count for count, weight in sources if weight is None)
    return [weight or left * count / max(unweighted, 1) for count, weight in sources]
