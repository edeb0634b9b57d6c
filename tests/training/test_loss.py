import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from queuepretrain import QueueInfoNCE, pretrain
from queuepretrain.objectives.cca import canonical_projections
from queuepretrain.objectives.pair_loss import batch_figures, not_negatives
from queuepretrain.objectives.sigmoid import SigmoidLoss

SCALE = 10.0


def unit(count, seed):
    vectors = torch.randn(2, count, 6, generator=torch.Generator().manual_seed(seed))
    return [functional.normalize(side, dim=1).requires_grad_() for side in vectors]


def with_queue(queued, size=None, **options):
    loss = QueueInfoNCE(6, len(queued[0]) if size is None else size, temperature=1 / SCALE, **options)
    loss.image_queue.push(queued[0])
    loss.text_queue.push(queued[1])
    return loss


def as_written(image, text, queued):
    ways = ((image, text, queued[1]), (text, image, queued[0]))
    targets = torch.arange(len(image))
    return sum(functional.cross_entropy(SCALE * a @ torch.cat([b, q.detach()]).T, targets) for a, b, q in ways) / 2


def assert_same_gradients(ours, expected, inputs):
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in (ours, expected)), atol=1e-4, rtol=1e-3)


@given(st.integers(2, 9), st.integers(0, 30), st.integers(0, 5))
def test_plain_is_the_formula_as_written(batch, count, unfilled):
    (image, text), queued = unit(batch, 0), unit(count, 1)
    ours, expected = with_queue(queued, count + unfilled, method="plain")(image, text), as_written(image, text, queued)
    torch.testing.assert_close(ours, expected)
    assert_same_gradients(ours, expected, (image, text))


def test_size_zero_is_in_batch_infonce_with_its_temperatures_gradient():
    (image, text), loss = unit(8, 0), QueueInfoNCE(6, 0, learn_temperature=True)
    logits, targets = loss.scale * image @ text.T, torch.arange(8)
    expected = (functional.cross_entropy(logits, targets) + functional.cross_entropy(logits.T, targets)) / 2
    assert_same_gradients(loss(image, text), expected, (image, text, loss.log_scale))


@given(st.integers(2, 9), st.integers(1, 40))
def test_corrected_has_the_true_value_and_the_surrogates_gradient(batch, count):
    (image, text), queued = unit(batch, 0), unit(count, 1)
    chunks, surrogate = max(1, round(count / batch)), 0
    for anchors, keys, old, mirror in ((image, text, queued[1], queued[0]), (text, image, queued[0], queued[1])):
        fresh, stale = SCALE * anchors @ keys.T, SCALE * anchors @ old.detach().T
        soft = functional.cross_entropy(stale, (SCALE * keys @ mirror.T).softmax(1).detach(), reduction="none")
        miss = 1 - torch.cat([fresh, stale], 1).softmax(1).diagonal().detach()
        beyond = stale.logsumexp(1) - sum(stale[:, c::chunks].logsumexp(1) for c in range(chunks)) / chunks
        others = fresh.masked_fill(torch.eye(batch, dtype=torch.bool), -torch.inf).logsumexp(1)
        surrogate = surrogate + (miss * (others + 0.7 * beyond + 0.4 * soft - fresh.diagonal())).mean() / 2
    ours = with_queue(queued, alpha=0.7, agreement=0.4)(image, text)
    torch.testing.assert_close(ours, as_written(image, text, queued))
    assert_same_gradients(ours, surrogate, (image, text))


@pytest.mark.parametrize(("method", "cancels"), [("corrected", True), ("plain", False)])
def test_a_drift_shared_by_all_queued_features(method, cancels):
    (image, text), queued = unit(4, 0), unit(32, 1)
    gradients = [
        torch.autograd.grad(with_queue([q + drift for q in queued], method=method, decoupled=True)(image, text), image)[
            0
        ]
        for drift in (0, 0.3)
    ]
    assert torch.allclose(*gradients, atol=1e-4) == cancels


@pytest.mark.parametrize("method", ["corrected", "plain"])
def test_duplicates_are_never_negatives(method):
    (image, text), loss = unit(4, 0), QueueInfoNCE(6, 64, method)
    ids = torch.tensor([[0, 0], [0, 1], [0, 2], [0, 3]])  # four captions of one photo
    for _ in range(3):
        value = loss(image, text, ids)
        assert value == 0
        assert not torch.autograd.grad(value, image)[0].any()


def test_validation_and_nan_leave_the_queues_alone():
    (image, text), loss = unit(4, 0), QueueInfoNCE(6, 64)
    loss.eval()(image, text)
    loss.train()(image * torch.nan, text)
    assert (len(loss.image_queue), len(loss.text_queue)) == (0, 0)
    loss(image, text).backward()
    assert (len(loss.image_queue), len(loss.text_queue)) == (4, 4)


def test_the_figures_give_the_queues_share_and_age():
    same, loss = functional.normalize(torch.ones(4, 6)), QueueInfoNCE(6, 12)
    for _ in range(6):
        loss(same, same)
    assert float(loss.figures["queue_share"]) == pytest.approx(12 / 16, abs=1e-4)
    assert float(loss.figures["queue_age"]) == pytest.approx(5.5 / 4, abs=1e-4)


def test_the_batchs_figures_show_collapse_and_leave_out_duplicates():
    apart, same, ids = torch.eye(4), torch.ones(4, 4) / 2, torch.tensor([[0, 0], [1, 1], [2, 2], [2, 2]])
    twice = apart[[0, 1, 2, 2]]
    assert batch_figures(twice, twice, not_negatives(ids)) == {"batch_accuracy": 1, "spread": 1}
    assert batch_figures(same, same, not_negatives(ids)) == {"batch_accuracy": 0, "spread": 0}


def test_the_sigmoid_loss_is_binary_cross_entropy_without_the_duplicates():
    (image, text), loss = unit(4, 0), SigmoidLoss(learn_temperature=True)
    ids, counted = torch.tensor([[0, 0], [1, 1], [2, 2], [3, 2]]), torch.ones(4, 4)
    counted[2, 3] = counted[3, 2] = 0
    logits = loss.scale * image @ text.T + loss.bias
    expected = functional.binary_cross_entropy_with_logits(logits, torch.eye(4), counted, reduction="sum") / 4
    torch.testing.assert_close(loss(image, text, ids), expected)
    assert_same_gradients(loss(image, text, ids), expected, (image, text, *loss.parameters()))


def test_a_run_learns_with_the_sigmoid_loss(small, tmp_path):
    run = pretrain("micro", **small | {"train.steps": 100, "train.lr": 3e-3}, loss={"kind": "sigmoid"}, out=tmp_path)
    assert run.metrics["mean_recall"] > 25  # chance is about 9
    assert run.history()[0]["train/bias"] != run.history()[-2]["train/bias"]


def test_the_closed_form_finds_a_shared_signal_under_loud_noise():
    shared = torch.randn(2000, 4)
    image, text = (
        torch.cat([shared, 3 * torch.randn(2000, 12)], 1) @ torch.linalg.qr(torch.randn(16, 16))[0] for _ in "ab"
    )
    to_image, to_text = canonical_projections(image, text, 8)
    assert functional.cosine_similarity(image @ to_image.T, text @ to_text.T).mean() > 0.97
