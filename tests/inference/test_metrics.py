import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.retrieval import RetrievalHitRate

from queuepretrain.metrics import retrieval
from queuepretrain.metrics.classification import classification_scores
from queuepretrain.metrics.retrieval import retrieval_scores

DIAGONAL = torch.arange(20)[:, None].expand(20, 2)


@given(st.integers(0, 1000), st.integers(12, 30), st.integers(1, 4))
def test_recall_is_torchmetrics_hit_rate(seed, images, captions):
    generator = torch.Generator().manual_seed(seed)
    image, text = torch.rand(images, 8, generator=generator), torch.rand(images * captions, 8, generator=generator)
    pairs = torch.stack([torch.arange(len(text)) // captions, torch.arange(len(text))], dim=1)
    right = torch.zeros(images, len(text), dtype=torch.bool).index_put_(tuple(pairs.T), torch.tensor(True))
    scores = retrieval_scores(image, text, pairs)
    for way, similarity, target in (
        ("image_to_text", image @ text.T, right),
        ("text_to_image", text @ image.T, right.T),
    ):
        queries = torch.arange(len(target))[:, None].expand_as(target)
        for k in (1, 5, 10):
            expected = RetrievalHitRate(top_k=k)(similarity, target, queries)
            assert scores[f"{way}_R@{k}"] == pytest.approx(100 * float(expected), abs=1e-3)


@pytest.mark.parametrize("value", [torch.nan, 0.0, 0.3])
def test_nan_or_constant_embeddings_score_nothing(value):
    vectors = torch.full((20, 4), value)
    scores = retrieval_scores(vectors, vectors, DIAGONAL)
    assert (scores["mean_recall"], scores["image_to_text_median_rank"]) == (0, 20)


def test_repeated_rows_do_not_compete():
    scores = retrieval_scores(torch.eye(4), torch.eye(4), DIAGONAL[:4].repeat(5, 1))
    assert scores["image_to_text_R@1"] == scores["text_to_image_R@1"] == 100
    assert scores["text_to_image_median_rank"] == 1


def test_scoring_in_blocks_changes_nothing(monkeypatch):
    image, text = torch.randn(2, 20, 4)
    whole = retrieval_scores(image, text, DIAGONAL)
    monkeypatch.setattr(retrieval, "SCORES_AT_ONCE", 60)
    assert retrieval_scores(image, text, DIAGONAL) == whole


def test_accuracy_is_over_samples_and_nan_is_wrong():
    scores = torch.tensor([[1, 0, 0], [1, 0, 0], [1, 0, 0], [torch.nan] * 3])
    result = classification_scores(scores, torch.tensor([0, 0, 1, 0]), ["a", "b", "absent"])
    assert (result["accuracy"], result["top5"]) == (0.5, 0.75)
    assert result["per_class"] == pytest.approx({"a": 2 / 3, "b": 0})
