"""What `evaluate` returns: a model's scores, its groups', and their differences from another model's."""

from typing import Any

import numpy as np

from queuepretrain.errors import UserError
from queuepretrain.inference.evaluation.exam import Groups, Outcome, Queries
from queuepretrain.metrics.bootstrap import Difference, effective_samples, paired_differences

BETTER, WORSE, NOISE, TOO_FEW = "better", "worse", "within noise", "too few to tell"


def comparison(ours: Outcome, theirs: Outcome, other_name: str) -> dict[str, Any]:
    assert ours.queries and theirs.queries
    if not np.array_equal(ours.queries.scored, theirs.queries.scored):
        raise UserError("the two models could not read the same images: remove those named above, and run it again")
    return {"model": other_name, "scores": theirs.scores, **_differences(ours.queries, theirs.queries)}


def group_scores(groups: Groups, ours: Outcome, theirs: Outcome | None) -> dict[str, dict[str, Any]]:
    """A query keeps the rank that it has among all the candidates, whatever their groups."""
    assert ours.queries
    found: dict[str, dict[str, Any]] = {}
    for name, members in ours.queries.in_groups(groups).items():
        tally = ours.queries.tally.select(members)
        found[name] = {**tally.size(), **tally.scores()}
        if theirs and theirs.queries:
            their_scores = theirs.queries.tally.select(members).scores()
            found[name]["against"] = {"scores": their_scores, **_differences(ours.queries, theirs.queries, members)}
    return found


def _differences(ours: Queries, theirs: Queries, members: np.ndarray | slice = slice(None)) -> dict[str, Any]:
    clusters = ours.clusters[members]
    found = paired_differences(ours.tally.select(members), theirs.tally.select(members), clusters)
    described = {name: described_difference(difference) for name, difference in found.items()}
    return {"difference": described, "samples": int(effective_samples(clusters))}


def described_difference(difference: Difference) -> dict[str, Any]:
    if difference.interval is None:
        return {"value": difference.value, "low": None, "high": None, "verdict": TOO_FEW}
    low, high = difference.interval
    verdict = BETTER if low > 0 else WORSE if high < 0 else NOISE
    return {"value": difference.value, "low": low, "high": high, "verdict": verdict}
