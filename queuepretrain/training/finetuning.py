"""Fine-tuning, for every task, as a Lightning module and a data module."""

from functools import partial
from typing import Any

from torch import Tensor

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.data.annotated_batches import AnnotatedBatches, augment
from queuepretrain.data.annotated_splits import AnnotatedSplits
from queuepretrain.data.augment import random_views
from queuepretrain.data.batches import Batch
from queuepretrain.data.order import StepLoader, batch_loader
from queuepretrain.metrics.vision import MAIN_SCORE, VisionScorer
from queuepretrain.models.heads import VisionModel
from queuepretrain.training.optimizer import parameter_groups
from queuepretrain.training.pair_data import CountingDataModule
from queuepretrain.training.task import Task


class AnnotatedDataModule(CountingDataModule):
    def __init__(self, config: FinetuneConfig, splits: AnnotatedSplits, size: tuple[int, int]) -> None:
        super().__init__(splits.skips, config.data.workers)
        self.loop = config.train
        self.train = AnnotatedBatches(splits.train, size, config.data.cache_mb)
        self.val = splits.val and AnnotatedBatches(splits.val, size, 0)

    def train_dataloader(self) -> StepLoader:
        make_batch = partial(self.train.of_step, batch_size=self.loop.batch_size, seed=self.loop.seed)
        return StepLoader(make_batch, -(-len(self.train.data) // self.loop.batch_size), *self.loader_options())

    def val_dataloader(self) -> Any:
        if not self.val:
            return []
        plan = self.val.validation_plan(self.loop.batch_size)
        return batch_loader(self.val.of_validation, plan, *self.loader_options())


class FinetuneModule(Task):
    def __init__(self, config: FinetuneConfig, network: VisionModel, classes: list[str]) -> None:
        super().__init__(config.train)
        self.config, self.network, self.classes = config, network, classes
        self.monitor = MAIN_SCORE[config.task]

    def parameter_groups(self) -> list[dict[str, Any]]:
        loop, tower = self.config.train, self.network.image
        decay = 1.0 if self.config.init == "random" else loop.layer_decay
        head = [p for name, p in self.network.named_parameters() if not name.startswith("image.")]
        groups = parameter_groups(self, head, self.config.head.lr, loop.weight_decay)
        for depth, layer in enumerate(reversed(tower.layers())):
            groups += parameter_groups(
                tower, layer, loop.lr * decay**depth, loop.weight_decay, loop.optimizer == "muon"
            )
        return groups

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        pixels, targets, image = batch["pixels"], batch["targets"], self.config.image
        if image.min_crop < 1 or image.flip:
            views = random_views(len(pixels), image.min_crop, image.flip, pixels.device)
            pixels, targets = augment(self.config.task, pixels, targets, views)
        loss = self.network.loss(pixels, targets)
        self.record(loss=loss)
        return loss

    def on_validation_epoch_start(self) -> None:
        self._scorer = VisionScorer(self.config.task, self.classes)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch["truths"]:
            self._scorer.update(self.network.predict(batch["pixels"], batch["sizes"]), batch["truths"])

    def on_validation_epoch_end(self) -> None:
        if self._scorer.images:
            self.publish({name: score for name, score in self._scorer.compute().items() if name != "per_class"})
