"""Learning from a frozen teacher through a queue of its vectors, in the words of docs/method.md."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from queuepretrain.objectives.cca import whitener
from queuepretrain.objectives.queue import FeatureQueue, shares_id

PARTNERS_SHARE = 0.3  # of the target across the sides; the rest is the teacher's own softmax
IMAGES_SHARE = 0.05  # of the images' covariance, which fills the directions that few pairs, or none, leave open
LEAST_RIDGE = 0.2  # in mean variances
LEAST_CORRELATION = 1e-3


class TeacherSpace(nn.Module):
    """From the teacher's unit vectors [n, T] to the student's space [n, D]. A row of zeros is unknown, and stays so."""

    means: Tensor  # [2, T], of images and of texts
    basis: Tensor  # [T, D]

    def __init__(self, images: Tensor, texts: Tensor, dim: int, whitened: bool = False) -> None:
        """Fitted on a sample. `texts` are the partners of the first `images`, and may be none."""
        super().__init__()
        self.register_buffer("means", torch.stack([_known_mean(images), _known_mean(texts)]))
        images, texts = self._centred(0, images).double(), self._centred(1, texts).double()
        cross = images[: len(texts)].T @ texts / max(len(texts), 1)
        moments = (cross + cross.T) / 2 + IMAGES_SHARE * images.T @ images / len(images)
        axes = _canonical_axes(moments, torch.cat([images, texts])) if whitened else torch.linalg.eigh(moments)[1]
        axes = axes.flip(1)[:, :dim]
        self.register_buffer("basis", functional.pad(axes.float(), (0, dim - axes.shape[1])))

    def _centred(self, side: int, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors - self.means[side], dim=1) * is_known(vectors)[:, None]

    def forward(self, side: int, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):
            return functional.normalize(self._centred(side, vectors) @ self.basis, dim=1)

    def turn_toward(self, taught: Tensor, own: Tensor) -> None:
        """Rotate, so that this space's vectors [n, D], on the CPU, lie as near as they can to a student's `own`."""
        left, _, right = torch.linalg.svd(taught.double().T @ own.double())
        self.basis.copy_((self.basis.cpu().double() @ left @ right).float())  # MPS has no float64


def _canonical_axes(moments: Tensor, vectors: Tensor) -> Tensor:
    """Weakest first. Each is as long as the sides agree along it, however little the `vectors` vary there."""
    whiten = whitener(vectors, LEAST_RIDGE)
    correlations, axes = torch.linalg.eigh(whiten @ moments @ whiten)
    return whiten @ axes * correlations.clamp(min=LEAST_CORRELATION).sqrt()


def is_known(vectors: Tensor) -> Tensor:
    return (vectors != 0).any(-1)


def _known_mean(vectors: Tensor) -> Tensor:
    return vectors.sum(0) / is_known(vectors).sum().clamp(min=1)


class Bank(nn.Module):
    """One side's vectors from the teacher: the batch's, then the queue's."""

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.queue = FeatureQueue(size, dim)

    def forward(self, ids: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors [B + K, D] and their ids [B + K, 2]. In training mode the batch then joins the queue."""
        queued, queued_ids = self.queue.offered()
        bank = torch.cat([vectors, queued]), torch.cat([ids, queued_ids])
        if self.training:
            self.queue.push(vectors, ids)
        return bank


def within_loss(student: Tensor, teacher: Tensor, bank: Tensor, temperature: float) -> Tensor:
    """The student's vectors [B, D] should rank their own side's `bank` as the teacher's do."""
    return _cross_entropy(student, _softmax(teacher, bank, temperature), bank, temperature, is_known(teacher))


def across_loss(
    student: Tensor, teacher: Tensor, ids: Tensor, bank: Tensor, bank_ids: Tensor, temperature: float
) -> Tensor:
    """They should rank the other side's `bank` as the teacher's do, and put their true partners first."""
    partners = (shares_id(ids, bank_ids) & is_known(bank)).float()
    target = _softmax(teacher, bank, temperature).lerp_(functional.normalize(partners, p=1, dim=1), PARTNERS_SHARE)
    return _cross_entropy(student, target, bank, temperature, is_known(teacher) & partners.any(1))


def _softmax(teacher: Tensor, bank: Tensor, temperature: float) -> Tensor:
    return (teacher / temperature @ bank.T).softmax(1)


def _cross_entropy(student: Tensor, target: Tensor, bank: Tensor, temperature: float, counts: Tensor) -> Tensor:
    each = functional.cross_entropy(student / temperature @ bank.T, target, reduction="none")
    return (each * counts).sum() / counts.sum().clamp(min=1)
