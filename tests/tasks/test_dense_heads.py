"""The detector's and the segmenter's losses, and the encoders that their neck can read."""

import pytest
import torch
from torch.nn import functional
from torchvision.ops import generalized_box_iou

from queuepretrain.config.finetuning import IGNORED
from queuepretrain.models.heads.box_loss import NO_BOX, box_loss, generalised_overlap
from queuepretrain.models.heads.detector import Detector
from queuepretrain.models.heads.neck import Rarity
from queuepretrain.models.heads.segmenter import Segmenter
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.timm_backbone import create_backbone
from queuepretrain.training.optim.optimizer import TowerOptimizer


def tower_of(size, model="test_vit", **options):
    return ImageTower(*create_backbone(model, False, size, options))


def pulls(anchors, boxes, labels):
    """[anchors, classes]: whether the loss raises that logit, when every anchor gives its own cell."""
    found = torch.cat([anchors[:, :2] - anchors[:, 2:], anchors[:, :2] + anchors[:, 2:]], 1)
    logits = torch.full((1, len(anchors), 2), -4.0, requires_grad=True)
    target = {"boxes": torch.tensor(boxes).view(-1, 4).float(), "labels": torch.tensor(labels).long()}
    loss = box_loss(found[None], logits, anchors, [target], torch.ones(2))
    assert loss.isfinite()
    return torch.autograd.grad(loss, logits)[0][0] < 0


@pytest.fixture(scope="module")
def anchors():
    return Detector(tower_of((128, 128)), 2, 100).anchors


def test_the_overlap_is_torchvisions():
    corners = torch.rand(2, 20, 2) * 50
    first, second = torch.cat([corners, corners + 1 + torch.rand(2, 20, 2) * 50], 2)
    torch.testing.assert_close(generalised_overlap(first[:, None], second), generalized_box_iou(first, second))


def test_a_box_goes_to_anchors_within_it_and_to_its_own_class(anchors):
    raised = pulls(anchors, [[0, 0, 60, 60], [70, 70, 90, 90]], [0, 1])
    first, second = (anchors[raised[:, label], :2] for label in (0, 1))
    assert len(first) > 0
    assert len(second) > 0
    assert first.max() <= 60
    assert 70 <= second.min() <= second.max() <= 90


def test_a_box_between_the_anchors_is_still_learned(anchors):
    assert anchors[pulls(anchors, [[13, 13, 15, 15]], [1])[:, 1]].tolist()[0] == [12, 12, 8]


@pytest.mark.parametrize(("boxes", "labels"), [([], []), ([[0, 0, 60, 60]], [NO_BOX])])
def test_with_no_box_or_one_that_was_cropped_away_all_is_background(anchors, boxes, labels):
    assert not pulls(anchors, boxes, labels).any()


def test_rare_classes_weigh_more_and_validation_counts_nothing():
    rarity = Rarity(2)
    assert rarity(torch.tensor([9999, 9])).tolist() == pytest.approx([1, 1000**0.3])
    assert rarity.eval()(torch.tensor([0, 10**6])).tolist() == pytest.approx([1, 1000**0.3])


def test_the_mask_loss_is_weighted_cross_entropy_and_dice_on_the_known_pixels():
    segmenter, pixels = Segmenter(tower_of((32, 32)), 4).eval(), torch.rand(2, 3, 32, 32) * 255
    segmenter.rarity.counts.copy_(torch.tensor([100, 10, 1, 1]))
    half = torch.tensor([0, 1, 2, IGNORED])[torch.randint(4, (2, 16, 16))]
    masks = half.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, None]
    logits = functional.interpolate(segmenter(pixels), (16, 16), mode="bilinear")
    chances = logits.softmax(1).movedim(1, 0)[:, half != IGNORED]
    truths = [half[half != IGNORED] == label for label in range(3)]  # the fourth class is absent
    dice = [1 - 2 * chances[n][truth].sum() / (chances[n].sum() + truth.sum()) for n, truth in enumerate(truths)]
    expected = functional.cross_entropy(logits, half, segmenter.rarity(None), ignore_index=IGNORED) + sum(dice) / 3
    assert segmenter.loss(pixels, masks).item() == pytest.approx(expected.item(), abs=2e-3)
    assert segmenter.loss(pixels, torch.full_like(masks, IGNORED)).item() == 0


@pytest.mark.parametrize(
    ("model", "side", "options"),
    [
        ("test_vit", 16, {"depth": 1, "patch_size": 8}),
        ("test_vit", 84, {"depth": 5, "patch_size": 14}),
        ("test_vit", 64, {"depth": 2, "patch_size": 32}),
        ("test_efficientnet", 64, {}),
        ("test_convnext", 64, {}),
        ("test_resnet", 64, {}),
        ("mobilenetv3_small_050", 64, {}),
        ("swin_tiny_patch4_window7_224", 64, {"depths": (1, 1, 1, 1), "embed_dim": 12}),
    ],
)
def test_both_heads_train_on_one_image_with_any_encoder(model, side, options):
    tower, pixels = tower_of((side, side), model, **options), torch.rand(1, 3, side, side) * 255
    shapes = [(one.shape[1], side // one.shape[2]) for one in tower.feature_maps(tower.normalise(pixels))]
    assert shapes == tower.map_shapes
    detector, segmenter = Detector(tower, 2, 100), Segmenter(tower, 2)
    assert detector(pixels)[0].shape == (1, len(detector.anchors), 4)
    assert segmenter(pixels).shape == (1, 2, side // 4, side // 4)
    boxes = [{"boxes": torch.tensor([[2.0, 2, 12, 12]]), "labels": torch.tensor([1])}]
    (detector.loss(pixels, boxes) + segmenter.loss(pixels, torch.ones(1, 1, side, side))).backward()
    assert all(kernel.grad is not None for head in (detector, segmenter) for kernel in head.hidden_kernels())


def test_muon_moves_a_kernel_as_it_moves_the_same_matrix():
    kernel = torch.nn.Parameter(torch.randn(8, 4, 3, 3))
    matrix = torch.nn.Parameter(kernel.detach().flatten(1).clone())
    before, gradient = matrix.detach().clone(), torch.randn(8, 36)
    for weight in (kernel, matrix):
        weight.grad = gradient.view_as(weight).clone()
        TowerOptimizer([{"params": [weight], "rule": "muon", "lr": 0.1}], clip=1).step()
    assert not torch.equal(matrix, before)
    assert torch.equal(kernel.flatten(1), matrix)
