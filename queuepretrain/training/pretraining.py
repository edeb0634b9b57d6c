"""Dual-queue contrastive pretraining as a Lightning module."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.augment import apply_views, random_views
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.errors import TrainingDivergedError, UserError
from queuepretrain.metrics.retrieval import retrieval_scores
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.towers.tower import Tower
from queuepretrain.objectives.infonce import QueueInfoNCE
from queuepretrain.training.module import Task
from queuepretrain.training.optim.optimizer import parameter_groups
from queuepretrain.training.pair_data import PairDataModule
from queuepretrain.training.ranks import copy_from_first_rank, from_all_ranks, rank_count
from queuepretrain.training.warm_start import frozen_features, set_starting_weights

POINT_SPREAD, CLUSTER_SPREAD = 1e-3, 0.05
COLLAPSE_PATIENCE = 100  # steps; random towers start close together


class PretrainModule(Task):
    """Takes the `config` of a PairDataModule, or any with `queue.size` set."""

    monitor = "mean_recall"

    def __init__(self, config: PretrainConfig, encoder: DualEncoder) -> None:
        super().__init__(config.train)
        if config.queue.size is None:
            raise UserError("set queue.size, or pass the data module's `config`, which derives it")
        self.config, self.encoder = config, encoder
        queue = config.queue
        self.objective = QueueInfoNCE(
            len(encoder.image.projection.weight),
            config.queue.size,
            queue.method,
            alpha=queue.alpha,
            agreement=queue.agreement,
            **config.loss.model_dump(),
        )
        self.averaged = copy.deepcopy(encoder).requires_grad_(False).eval() if queue.method == "momentum" else None
        self._last_sound_step = 0
        self._frozen: dict[str, Tensor] = {}
        self._embedded: list[tuple[str, list[int], np.ndarray]] = []

    def parameter_groups(self) -> list[dict[str, Any]]:
        config, loop = self.config, self.config.train
        muon = loop.optimizer == "muon"
        groups = []
        for tower, lr in ((self.encoder.image, config.image.lr), (self.encoder.text, config.text.lr)):
            groups += parameter_groups(tower, tower.backbone.parameters(), lr or loop.lr, loop.weight_decay, muon)
        for group in groups:
            if group["rule"] == "rows":
                group["lr"] = config.text.word_lr or group["lr"]
        added = [*self.encoder.image.added_parameters(), *self.encoder.text.added_parameters()]
        groups += parameter_groups(self, added, config.caption.lr, loop.weight_decay)
        heads = [self.encoder.image.projection.weight, self.encoder.text.projection.weight, self.objective.log_scale]
        return groups + parameter_groups(self, heads, loop.lr, loop.weight_decay)

    def on_train_start(self) -> None:
        super().on_train_start()
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, PairDataModule):
            torch.manual_seed(self.loop.seed)
            with self.trainer.precision_plugin.forward_context():
                self._frozen = frozen_features(self.config, self.encoder, data, self.total_steps)
                if self.global_step == 0:
                    set_starting_weights(self.config, self.encoder, data, self._frozen)
                    copy_from_first_rank(self.encoder)
        if self.averaged and self.global_step == 0:
            self.averaged.load_state_dict(self.encoder.state_dict())
        if self.config.train.compile:
            # A CUDA graph owns one set of activations, and gradient caching needs the tower several times a step.
            graphs = self.device.type == "cuda" and not self.config.train.chunk_size
            for tower in (self.encoder.image, self.encoder.text):
                tower.compile_blocks(mode="reduce-overhead" if graphs else None)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.config.train.compile:
            torch.compiler.cudagraph_mark_step_begin()

    def augmented(self, pixels: Tensor) -> Tensor:
        image = self.config.image
        if image.min_crop < 1 or image.flip:
            return apply_views(pixels, random_views(len(pixels), image.min_crop, image.flip, pixels.device))
        return pixels

    def of_all_ranks(self, ids: Tensor, *features: Tensor) -> Sequence[Tensor]:
        """Every rank's rows. The gather sums the ranks' equal gradients, and DDP then averages them."""
        if rank_count() == 1:
            return ids, *features
        stacked = cast(Tensor, self.all_gather(torch.stack(features, 1), sync_grads=True))
        return cast(Tensor, self.all_gather(ids)).flatten(0, 1), *stacked.flatten(0, 1).unbind(1)

    def contrast(self, image: Tensor, text: Tensor, ids: Tensor, keys: Sequence[Tensor] = ()) -> Tensor:
        ids, image, text, *keys = self.of_all_ranks(ids, image, text, *keys)
        loss = self.objective(image, text, ids, tuple(key.detach() for key in keys) or None)
        self.record(contrastive_loss=loss, temperature=1 / self.objective.scale, **self.objective.health)
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        pixels = self.augmented(batch["pixels"])
        chunks = [(chunk,) for chunk in pixels.split([len(texts.tokens) for texts in batch["texts"]])]

        def embed(encoder: DualEncoder) -> tuple[Tensor, Tensor]:
            # The backward pass then frees the images' many activations before it makes the text tower's gradients.
            text = _encode(encoder.text, batch["texts"], self._frozen.get("text"), batch["ids"][:, 1])
            return _encode(encoder.image, chunks, self._frozen.get("image"), batch["ids"][:, 0]), text

        keys: Sequence[Tensor] = ()
        if self.averaged:
            with torch.no_grad():
                averaged, current = list(self.averaged.parameters()), list(self.encoder.parameters())
                torch._foreach_lerp_(averaged, current, 1 - self.config.queue.momentum)  # type: ignore[arg-type]
                keys = embed(self.averaged)
        loss = self.contrast(*embed(self.encoder), batch["ids"], keys)
        self.record(loss=loss)
        return loss

    def check_health(self, step: int) -> None:
        super().check_health(step)
        if "spread" not in self.summary:
            return
        # Collapse is one point, or a tight cluster that stays near chance once the warm-up is over.
        spread, near_chance = self.summary["spread"], min(2.5 / (self.loop.batch_size * rank_count()), 0.6)
        stuck = spread < CLUSTER_SPREAD and self.summary["batch_accuracy"] < near_chance
        if not stuck or step <= self.loop.warmup * self.total_steps or not self._last_sound_step:
            self._last_sound_step = step
        if step >= COLLAPSE_PATIENCE and (spread < POINT_SPREAD or step - self._last_sound_step >= COLLAPSE_PATIENCE):
            advice = "Use queue.method=corrected" if self.config.queue.method == "plain" else "Lower train.lr"
            raise TrainingDivergedError(
                f"the embeddings collapsed by step {step}: different items are "
                f"{spread:.1e} apart in cosine distance. {advice}"
            )

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch["indices"]:
            vectors = getattr(self.encoder, batch["side"])(*batch["inputs"]).cpu().numpy()
            self._embedded.append((batch["side"], batch["indices"], vectors))

    def validation_scores(self) -> dict[str, float]:
        pairs, dim = self.trainer.datamodule.val.pairs, self.objective.image_queue.features.shape[1]  # type: ignore[attr-defined]
        vectors = {"image": torch.zeros(len(pairs.images), dim), "text": torch.zeros(len(pairs.texts), dim)}
        seen = {side: np.zeros(len(table), bool) for side, table in vectors.items()}
        for side, indices, batch in itertools.chain(*from_all_ranks(self._embedded)):
            vectors[side][indices], seen[side][indices] = torch.from_numpy(batch), True
        self._embedded = []
        rows = pairs.rows[seen["image"][pairs.rows[:, 0]] & seen["text"][pairs.rows[:, 1]]]
        return retrieval_scores(vectors["image"], vectors["text"], torch.from_numpy(rows)) if len(rows) else {}

    def on_validation_epoch_end(self) -> None:
        if scores := self.validation_scores():  # Lightning's sanity check stops before the texts
            self.publish(scores)


def _encode(tower: Tower, chunks: list[Any], frozen: Tensor | None, ids: Tensor) -> Tensor:
    """Several chunks are gradient caching: each is encoded again, with its random state, in the backward pass."""
    if frozen is not None:
        return tower.projection(frozen[ids])
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return torch.cat([tower(*chunk) for chunk in chunks])
    device = tower.projection.weight.device.type
    # Shared half-precision copies of the weights would also sum the chunks' gradients in half precision.
    with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
        return torch.cat([checkpoint(tower, *chunk, use_reentrant=False) for chunk in chunks])
