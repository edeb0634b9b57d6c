import numpy as np
import pytest

from queuepretrain.metrics import bootstrap
from queuepretrain.metrics.bootstrap import linked_clusters, paired_differences
from queuepretrain.metrics.tallies import share_tally


def difference(ours, theirs, clusters):
    return paired_differences(*(share_tally({"hit": hits}) for hits in (ours, theirs)), clusters)["hit"]


@pytest.fixture
def hits():
    return np.random.default_rng(0).random((2, 400)) < [[0.6], [0.5]]


def test_the_interval_is_the_textbook_one_for_paired_samples(hits):
    gaps = hits[0].astype(float) - hits[1]
    value, (low, high) = difference(*hits, np.arange(400))
    assert value == pytest.approx(gaps.mean())
    assert (high - value, value - low) == pytest.approx([1.966 * gaps.std(ddof=1) / 20] * 2, rel=0.04)


def test_five_captions_of_a_photo_are_no_more_evidence_than_one(hits):
    once = difference(*hits, np.arange(400))
    assert difference(*hits.repeat(5, 1), np.arange(2000) // 5).interval == pytest.approx(once.interval)


def test_both_models_get_the_same_draws_whatever_the_block(hits, monkeypatch):
    assert difference(hits[0], hits[0], np.arange(400)) == (0, (0, 0))
    whole = difference(*hits, np.arange(400))
    monkeypatch.setattr(bootstrap, "DRAWS_AT_ONCE", 3000)
    assert difference(*hits, np.arange(400)) == whole


@pytest.mark.parametrize("clusters", [np.arange(400) % 5, np.arange(400).clip(min=300)])
def test_few_clusters_or_one_huge_one_give_no_interval(hits, clusters):
    assert difference(*hits, clusters).interval is None


def test_images_that_share_a_caption_at_any_remove_are_one_cluster():
    clusters = linked_clusters(np.array([[0, 4], [2, 5], [1, 4], [1, 5], [3, 6]]), 7)
    assert (clusters == clusters[0]).tolist() == [True, True, True, False, True, True, False]
    assert clusters[3] == clusters[6]
