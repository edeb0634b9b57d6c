import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from queuepretrain import FeatureQueue


def filled(size, pushes):
    queue, start = FeatureQueue(size, 1), 0
    for count in pushes:
        queue.push(torch.arange(start, start + count, dtype=torch.float)[:, None])
        start += count
    return queue


def served(queue, ids=((-1, -1),)):
    features, excluded = queue.negatives(torch.tensor(ids))
    return sorted(features[~excluded[0], 0].tolist())


@pytest.mark.parametrize(
    ("size", "pushes", "kept"), [(10, [4, 4, 4, 3], range(5, 15)), (4, [6], range(2, 6)), (10, [5], range(5))]
)
def test_keeps_the_newest_and_serves_only_filled_slots(size, pushes, kept):
    assert served(filled(size, pushes)) == list(kept)


@given(st.integers(0, 20), st.lists(st.integers(1, 25), max_size=8))
def test_any_size_with_any_batches_is_first_in_first_out(size, pushes):
    queue, total = filled(size, pushes), sum(pushes)
    expected = list(range(max(0, total - size), total))
    assert queue.contents()[:, 0].tolist() == served(queue) == expected
    assert len(queue) == len(expected)


def test_the_same_image_or_text_is_never_a_negative():
    queue = FeatureQueue(8, 1)
    queue.push(torch.arange(4.0)[:, None], torch.tensor([[0, 0], [0, 1], [1, 2], [2, 0]]))
    assert served(queue, [[0, 0]]) == [2]
    assert served(queue, [[3, 3]]) == [0, 1, 2, 3]


def test_a_nan_batch_is_refused_and_leaves_no_served_gap():
    queue = filled(6, [2])
    queue.push(torch.tensor([[7.0], [torch.nan]]))
    assert served(queue) == [0, 1]
    queue.push(torch.tensor([[9.0]]))
    assert queue.contents()[:, 0].tolist() == served(queue) == [0, 1, 9]


def test_state_survives_a_checkpoint():
    restored = FeatureQueue(5, 1)
    restored.load_state_dict(filled(5, [3, 4]).state_dict())
    restored.push(torch.tensor([[7.0]]))
    assert restored.contents()[:, 0].tolist() == served(restored) == [3, 4, 5, 6, 7]
