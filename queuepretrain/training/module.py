"""What every Lightning module here shares: the optimiser, its schedule, seeding, and the guards against NaN."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from queuepretrain.config.schema import LoopConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.errors import TrainingDivergedError, UserError
from queuepretrain.models.towers.tower import Tower
from queuepretrain.objectives.pair_loss import Figures
from queuepretrain.training.optim.optimizer import Group, TowerOptimizer
from queuepretrain.training.ranks import rank_count
from queuepretrain.training.replay import Replay

MAX_SKIPPED_STEPS = 30  # fp16 loss scaling may refuse a dozen in a row while it settles


class Task(pl.LightningModule):
    """A subclass gives `parameter_groups`, `loss_of`, and its validation hooks."""

    monitor: str  # the validation score that picks the best checkpoint
    skipped_in_a_row: Tensor
    writes_to_loggers = True
    replays = False  # set by our own loop alone: a graph would skip the hooks of another Trainer

    def __init__(self, loop: LoopConfig) -> None:
        super().__init__()
        self.loop = loop
        self.register_buffer("skipped_in_a_row", torch.zeros(()))
        self.summary: dict[str, float] = {}  # means over the last `log_every` steps
        self.scores: dict[str, float] = {}  # of the last validation
        self.scored_at = -1
        self.replay: Replay | None = None
        self._recorded: list[Figures] = []

    def parameter_groups(self) -> list[Group]:
        raise NotImplementedError

    def completed(self, batch: Batch) -> Batch:
        """The part of a step that needs the host."""
        return batch

    def loss_of(self, batch: Batch) -> Figures:
        """The rest, which a CUDA graph can repeat: `loss`, and other figures to log."""
        raise NotImplementedError

    @property
    def can_replay(self) -> bool:
        return not self.loop.checkpoint_activations  # which saves the random state on the host

    @property
    def is_known_to_replay(self) -> bool:
        """Whether all of a step is code that is known to decide nothing on the host."""
        return False

    def frozen_names(self) -> set[str]:
        """Of the weights that no step changes."""
        towers = [part for part in self.modules() if isinstance(part, Tower)]
        frozen = {weight for tower in towers for weight in tower.backbone.parameters() if not weight.requires_grad}
        return {name for name, weight in self.named_parameters() if weight in frozen}

    def conclude(self) -> dict[str, float]:
        """Called after the last step, before the model is saved. It may change the weights, and give their scores."""
        return {}

    def check_health(self, step: int) -> None:
        """Raise TrainingDivergedError if `summary` shows that going on is pointless."""
        if self.skipped_in_a_row >= min(MAX_SKIPPED_STEPS, self.total_steps):
            raise TrainingDivergedError(
                f"the loss or its gradient has been NaN or infinite for {int(self.skipped_in_a_row)} steps, up to "
                f"step {step}. Lower train.lr or set train.precision=fp32"
            )

    @property
    def total_steps(self) -> int:
        trainer = self.trainer
        if trainer.max_steps > 0:
            return trainer.max_steps
        if (trainer.max_epochs or 0) <= 0:
            raise UserError("the learning-rate schedule needs the Trainer's max_steps or max_epochs")
        return -(-int(trainer.num_training_batches) // trainer.accumulate_grad_batches) * (trainer.max_epochs or 1)

    @property
    def _has_listeners(self) -> bool:
        return self.writes_to_loggers and bool(self.loggers)

    def setup(self, stage: str) -> None:
        # NCCL cannot reduce a sparse gradient, and MPS has few sparse kernels.
        needs_dense = self.trainer.world_size > 1 or self.trainer.strategy.root_device.type == "mps"
        for layer in self.modules():
            if isinstance(layer, nn.Embedding) and needs_dense:
                layer.sparse = False

    def configure_optimizers(self) -> TowerOptimizer:
        groups = [group | {"peak_lr": group["lr"]} for group in self.parameter_groups()]
        return TowerOptimizer(groups, self.loop.clip, self.loop.batch_size * rank_count())

    def configure_gradient_clipping(self, optimizer: Any, gradient_clip_val: Any = None, *_: Any, **__: Any) -> None:
        optimizer.clip = gradient_clip_val or self.loop.clip  # torch's own clipping rejects sparse gradients

    def on_train_start(self) -> None:
        norms = [layer for layer in self.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        self._statistics = [buffer for layer in norms if layer.training for buffer in layer.buffers()]
        if self.replays:
            optimizer: Any = self.trainer.optimizers[0]
            self.replay = Replay(self, self.loss_of, optimizer, getattr(self.trainer.precision_plugin, "scaler", None))

    def teardown(self, stage: str) -> None:
        self.replay = None  # and its memory

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Seeding each step from its number is what makes a resumed run draw the same numbers.
        within = batch_idx % self.trainer.accumulate_grad_batches
        seed = hash((self.loop.seed, self.global_step, within * self.trainer.world_size + self.global_rank)) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        self.lr_share = lr_share(self.global_step, self.total_steps, self.loop.warmup)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * self.lr_share
        self._statistics_before = [buffer.clone() for buffer in self._statistics]
        self._recorded.append({})

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        """The loss, or None if a graph has taken the whole step."""
        batch = self.completed(batch)
        replayed = self.replay and self.replay.step(batch)
        figures = replayed or self.loss_of(batch)
        if self._recorded:  # empty outside a Trainer
            self._recorded[-1] |= {name: value.detach() for name, value in figures.items()}
        return None if replayed else figures["loss"]

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        optimizer: Any = self.trainer.optimizers[0]
        optimizer.zero_grad()  # Lightning would keep the gradients in memory through the next forward pass
        for buffer, before in zip(self._statistics, self._statistics_before, strict=True):
            torch.where(optimizer.skipped, before, buffer, out=buffer)  # a NaN batch would poison batch norm
        self.skipped_in_a_row.add_(1).mul_(optimizer.skipped)
        self._recorded[-1] |= {"grad_norm": optimizer.grad_norm, "skipped_steps": optimizer.skipped.float()}
        if self.is_log_step(self.global_step + 1):  # Lightning counts the step after this hook
            self._summarise()

    def is_log_step(self, step: int) -> bool:
        return step % self.loop.log_every == 0 or step == self.total_steps

    def _summarise(self) -> None:
        """The only place where training waits for the GPU."""
        self.summary = {"lr_share": self.lr_share}
        for name in self._recorded[-1]:
            values = torch.stack([step[name] for step in self._recorded if name in step]).float()
            self.summary[name] = float(values[values.isfinite()].mean())
        self._recorded.clear()
        self.log_dict(
            {f"train/{name}": value for name, value in self.summary.items()}, logger=self._has_listeners, batch_size=1
        )
        self.check_health(self.global_step + 1)

    def publish(self, scores: dict[str, float]) -> None:
        self.scores, self.scored_at = scores, self.global_step
        self.log_dict({f"val/{name}": value for name, value in scores.items()}, logger=self._has_listeners)


def lr_share(step: int, total: int, warmup: float) -> float:
    rise = max(1, round(total * warmup))
    return max(0.0, min((step + 1) / rise, (total - step) / max(1, total - rise)))
