"""Pretraining as a Lightning module: one step encodes the batch and sums the objective's terms."""

import copy
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.errors import TrainingDivergedError, UserError
from queuepretrain.models.description import DualEncoderDescription
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.fast.packed_layers import PACKED_FAMILIES
from queuepretrain.objectives.pair_loss import AnyPairLoss, Figures, PairLoss
from queuepretrain.training.data_module import TrainingLoader
from queuepretrain.training.module import Task
from queuepretrain.training.optim.optimizer import Group, parameter_groups
from queuepretrain.training.pairs.augment import Augment, augmented
from queuepretrain.training.pairs.data import PairDataModule
from queuepretrain.training.pairs.encoding import KnownFeatures, PooledFeatures, all_pixels, encode
from queuepretrain.training.pairs.validation import FrozenOutputs, RetrievalTally
from queuepretrain.training.pairs.warm_start import IndexedSample, LoaderSample, Sample, set_starting_weights
from queuepretrain.training.ranks import copy_from_first_rank, rank_count
from queuepretrain.training.teacher.teaching import teach
from queuepretrain.training.terms.contrastive import configured_loss
from queuepretrain.training.terms.objectives import terms_of
from queuepretrain.training.terms.teacher import TeacherTerm
from queuepretrain.training.terms.term import Term

POINT_SPREAD, CLUSTER_SPREAD = 1e-3, 0.05
COLLAPSE_PATIENCE = 100  # steps; random towers start close together
FORMAT_1_NAMES = {"objective.": "terms.contrastive.loss.", "among_links.": "terms.clicks.among_links."}


class PretrainModule(Task):
    """Takes the `config` of a PairDataModule, or any with `queue.size` set.

    `loss` replaces the configured pair loss, and all its parameters train. `augment` is applied to each training image.
    """

    def __init__(
        self,
        config: PretrainConfig,
        encoder: DualEncoder,
        loss: AnyPairLoss | None = None,
        augment: Augment | None = None,
    ) -> None:
        super().__init__(config.train)
        self.config, self.encoder = config, encoder
        encoder.image.set_frames(config.image.frames or 1)
        self.terms = nn.ModuleDict(terms_of(config, configured_loss(config, encoder.dim) if loss is None else loss))
        self.augment = augment
        self.facts: dict[str, str] = {}  # further rows of the model card
        self.monitor = "mean_recall" if config.caption.contrastive_weight else "caption_likelihood"
        self.averaged = None
        if config.queue.method == "momentum":
            towers = copy.deepcopy((encoder.image, encoder.text))
            self.averaged = DualEncoder(*towers).requires_grad_(False).eval()
        self._last_sound_step = 0
        self._known: Mapping[str, KnownFeatures] = {}
        self._tally = RetrievalTally()
        self._frozen_outputs = FrozenOutputs(config.data.cache_mb)

    @property
    def each_term(self) -> list[Term]:
        return cast(list[Term], list(self.terms.values()))

    @property
    def teacher(self) -> TeacherTerm | None:
        return cast(TeacherTerm, self.terms["teacher"]) if "teacher" in self.terms else None

    @property
    def description(self) -> DualEncoderDescription:
        """Of the model as it stands."""
        loss = self.terms["contrastive"].loss
        temperature = 1 / loss.scale.item() if isinstance(loss, PairLoss) else self.config.loss.temperature
        return self.encoder.description.changed(temperature=temperature)

    def parameter_groups(self) -> list[Group]:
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
        heads = [self.encoder.image.projection.weight, self.encoder.text.projection.weight, *self.terms.parameters()]
        groups += parameter_groups(self, heads, loop.lr, loop.weight_decay)
        return groups + [group for term in self.each_term for group in term.encoder_groups(self.encoder)]

    def frozen_names(self) -> set[str]:
        return {name for name in super().frozen_names() if name.startswith("encoder.")}  # averaged towers do change

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["state_dict"]
        for old, new in FORMAT_1_NAMES.items():
            for name in [name for name in state if name.startswith(old)]:
                state[new + name.removeprefix(old)] = state.pop(name)

    def setup(self, stage: str) -> None:
        """A teacher's pass comes here, when the ranks have met and the student has yet to take the GPU."""
        super().setup(stage)
        self._frozen_outputs = FrozenOutputs(self.config.data.cache_mb)  # a later call may bring other data
        if not self.teacher or stage != "fit":
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, PairDataModule):
            raise UserError("teacher.model needs a PairDataModule, given to Trainer.fit as datamodule=")
        self.teacher.learn_from(teach(self.config, self.encoder, data, self.trainer), self.encoder, data)
        self.facts["Teacher"] = self.teacher.lessons.name
        if data.val and not data.splits.validates_texts:
            self.monitor = "teacher_cosine"

    def on_train_start(self) -> None:
        super().on_train_start()
        torch.manual_seed(self.loop.seed)
        with self.trainer.precision_plugin.forward_context():
            sample = self._prepare_for(self.trainer.train_dataloader)
            if self.global_step == 0:
                set_starting_weights(self.config, self.encoder, sample)
                if self.teacher and isinstance(sample, IndexedSample):
                    self.teacher.begin(self.encoder, sample)
                copy_from_first_rank(self.encoder)
        if self.averaged and self.global_step == 0:
            self.averaged.image.load_state_dict(self.encoder.image.state_dict())
            self.averaged.text.load_state_dict(self.encoder.text.state_dict())
        if self.config.train.compile:
            self.compile_towers()

    def compile_towers(self) -> None:
        # A CUDA graph owns one set of activations, and gradient caching needs the tower several times a step.
        graphs = self.device.type == "cuda" and not self.config.train.chunk_size and not self.replays
        for tower in (self.encoder.image, self.encoder.text):
            tower.compile_blocks(mode="reduce-overhead" if graphs else None)

    def _prepare_for(self, loader: Any) -> Sample:
        if not (isinstance(loader, TrainingLoader) and isinstance(loader.data, PairDataModule)):
            return LoaderSample(self.encoder, loader)
        for term in self.each_term:
            term.prepare(loader.data.splits)
        sample = IndexedSample(self.config, self.encoder, loader.data)
        self._known = self.known_features(sample)
        readable = self._known["image"].readable if "image" in self._known else None
        loader.make_batch = loader.data.batch_maker(readable, self.replays)
        return sample

    @property
    def constant_sides(self) -> tuple[str, ...]:
        """Those whose inputs are the same in every epoch."""
        image = self.config.image
        drops_patches = image.patch_drop and not self.encoder.image.is_frozen  # a frozen tower stays in eval mode
        return ("text",) if self.augment is not None or image.is_augmented or drops_patches else ("image", "text")

    def known_features(self, sample: IndexedSample) -> Mapping[str, KnownFeatures]:
        """By side, what spares a step the frozen part of a tower."""
        frozen = sample.encode_frozen(self.total_steps, self.constant_sides)
        return {side: PooledFeatures(features) for side, features in frozen.items()}

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.config.train.compile:
            torch.compiler.cudagraph_mark_step_begin()

    @property
    def can_replay(self) -> bool:
        loop = self.config.train
        return super().can_replay and not (loop.chunk_size or loop.memory_gb)

    @property
    def is_known_to_replay(self) -> bool:
        has_own_parts = self.config.own.loss or self.config.own.augment
        text_family = self.encoder.text.backbone.config.model_type
        has_known_towers = self.encoder.image.takes_shortcut and text_family in PACKED_FAMILIES
        return has_known_towers and not (has_own_parts or self.config.train.compile)

    def completed(self, batch: Batch) -> Batch:
        for term in self.each_term:
            batch = batch | term.additions(batch)
        return batch

    def loss_of(self, batch: Batch) -> Figures:
        pixels = augmented(all_pixels(batch), self.config.image, self.augment, batch.get("views"))
        keys, chunk_size = None, self.config.train.chunk_size
        if self.averaged:
            with torch.no_grad():
                self._follow_encoder(self.averaged)
                keys = encode(self.averaged, pixels, batch, self._known, chunk_size)[:2]
        features = encode(self.encoder, pixels, batch, self._known, chunk_size)._replace(keys=keys)
        losses: dict[str, Tensor] = {}
        figures: Figures = {}
        for term in self.each_term:
            weighted, own_figures = term(self.encoder, features, batch)
            losses |= weighted
            figures |= own_figures
        return figures | {"loss": cast(Tensor, sum(losses.values()))}

    def _follow_encoder(self, averaged: DualEncoder) -> None:
        current: list[Tensor] = [*self.encoder.image.parameters(), *self.encoder.text.parameters()]
        torch._foreach_lerp_([*averaged.parameters()], current, 1 - self.config.queue.momentum)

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
        if self.monitor != "teacher_cosine":
            self._tally.add(self.encoder, batch, self._frozen_outputs)
        for term in self.each_term:
            term.validate(self.encoder, batch)

    def on_validation_epoch_end(self) -> None:
        scores, self._tally = self._tally.scores(), RetrievalTally()
        for term in self.each_term:
            scores |= term.scores()
        if scores:  # Lightning's sanity check stops before the texts
            self.publish(scores)
