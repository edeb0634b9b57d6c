"""Training the upper blocks from cached states, and then keeping what helps on the slice."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.models.description import DualEncoderDescription
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.hardware import choose_device
from queuepretrain.models.towers.low_rank import add_low_rank, merge_low_rank
from queuepretrain.objectives.pair_loss import AnyPairLoss
from queuepretrain.runs.adapting.calibration import calibrated
from queuepretrain.runs.adapting.choice import Merit, beats_chance
from queuepretrain.runs.adapting.encoded import EncodedData
from queuepretrain.runs.adapting.features import TowerFeatures
from queuepretrain.runs.adapting.maps import fit_maps
from queuepretrain.training.pairs.augment import Augment
from queuepretrain.training.pairs.encoding import KnownFeatures
from queuepretrain.training.pairs.module import PretrainModule
from queuepretrain.training.pairs.warm_start import IndexedSample

log = logging.getLogger(__name__)

BLENDS = (1.0, 0.7, 0.4)  # the trained weights' share, beside those that training began with

Weights = dict[str, Tensor]


class AdaptModule(PretrainModule):
    """`begin` comes before the trainer restores a checkpoint, so a resumed run has the same candidates."""

    def __init__(
        self,
        config: PretrainConfig,
        encoder: DualEncoder,
        start: DualEncoderDescription,
        loss: AnyPairLoss | None,
        augment: Augment | None,
    ) -> None:
        super().__init__(config, encoder, loss, augment)
        self.temperature, self.bias = start.temperature, start.bias
        self.facts = {"Adapted from": start.image.base or "an earlier run"}
        self._changing = [name for name, weight in encoder.named_parameters() if weight.requires_grad]

    @property
    def description(self) -> DualEncoderDescription:
        return self.encoder.description.changed(temperature=self.temperature, bias=self.bias)

    @property
    def can_replay(self) -> bool:
        return False  # its steps read the states from disk

    def begin(self, data: EncodedData) -> None:
        """Score the start, and fit the maps."""
        self.data, self._start = data, self._copies(self._changing)
        self.scores = self._scores_before = data.validation_scores(TowerFeatures.at_start)
        self._slice_at_start = data.slice_pairs(TowerFeatures.at_start)
        self._start_merit = Merit.of(*self._slice_at_start.vectors(data.sides))
        fit_maps(data, self._slice_at_start, self.config)
        maps = [name for name in self._changing if ".projection." in name]
        self._mapped = self._start | self._copies(maps)
        if self.config.adapt.lora_rank:
            for tower in (self.encoder.image, self.encoder.text):
                add_low_rank(tower.backbone, self.config.adapt.lora_rank)

    def known_features(self, sample: IndexedSample) -> Mapping[str, KnownFeatures]:
        return self.data.known_features(self.constant_sides)

    def conclude(self) -> dict[str, float]:
        merge_low_rank(self.encoder)
        self.encoder.to(choose_device(self.loop.accelerator)).eval()
        vectors, merit, kept = self._load_best_blend()
        pool = TowerFeatures.now
        if merit.is_surely_above(self._start_merit) and beats_chance(*vectors):
            self.temperature, self.bias = calibrated(*vectors, has_bias=self.bias is not None)
        else:
            self.encoder.load_state_dict(self._start, strict=False)
            pool, kept = TowerFeatures.at_start, "the starting model, since nothing was clearly better"
        log.info("chosen on %d held-back training images: %s", len(vectors[0]), kept)
        self.facts["Kept"] = kept
        self.scores = self.data.validation_scores(pool)
        self.encoder.cpu()
        if self.scores:
            before = self.scores["mean_recall_before"] = self._scores_before["mean_recall"]
            message = "mean recall among %d validation images: %.1f before, %.1f after"
            log.info(message, self.scores["images"], before, self.scores["mean_recall"])
        return self.scores

    def _load_best_blend(self) -> tuple[tuple[Tensor, Tensor, Tensor], Merit, str]:
        """Its vectors and merit on the slice, and what it is."""
        trained, candidates = self._copies(self._changing), []
        for share in (*BLENDS, 0.0):
            self._load_blend(trained, share)
            pairs = self.data.slice_pairs(TowerFeatures.now) if share else self._slice_at_start
            vectors = pairs.vectors(self.data.sides)
            candidates.append((vectors, Merit.of(*vectors), share))
            log.debug("blend %g has merit %.4f", share, candidates[-1][1].mean)
        vectors, merit, share = max(candidates, key=lambda candidate: candidate[1].mean)
        self._load_blend(trained, share)
        return vectors, merit, f"the maps, and {share:.0%} of what the steps changed" if share else "the maps alone"

    def _load_blend(self, trained: Weights, share: float) -> None:
        blend = {name: torch.lerp(weight, trained[name], share) for name, weight in self._mapped.items()}
        self.encoder.load_state_dict(blend, strict=False)

    def _copies(self, names: list[str]) -> Weights:
        """On the CPU."""
        state = self.encoder.state_dict()
        return {name: state[name].to("cpu", copy=True) for name in names}
