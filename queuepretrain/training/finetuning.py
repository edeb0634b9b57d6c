"""Fine-tuning, for every task, as a Lightning module and a data module."""

from collections.abc import Iterable
from typing import Any

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.data.batching.augment import apply_views, random_views
from queuepretrain.data.batching.loaders import StepLoader
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.description import FinetunedDescription
from queuepretrain.models.heads.base import VisionModel
from queuepretrain.objectives.pair_loss import Figures
from queuepretrain.tasks.batches import batches_of, predictions_of
from queuepretrain.tasks.choice import task_named
from queuepretrain.tasks.splits import AnnotatedSplits
from queuepretrain.training.data_module import CountingDataModule
from queuepretrain.training.module import Task
from queuepretrain.training.optim.optimizer import parameter_groups
from queuepretrain.training.ranks import from_all_ranks

DENSE_BATCH = 32  # to Muon, which paces its whitening by samples: a few images give a dense head very many


class AnnotatedDataModule(CountingDataModule):
    def __init__(
        self, config: FinetuneConfig, splits: AnnotatedSplits, model: FinetunedDescription, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(splits.skips, config.data.workers, config.train)
        self.train = batches_of(splits.task, splits.train, model, tokenizer, config.data.cache_mb)
        self.val = batches_of(splits.task, splits.val, model, tokenizer, 0) if splits.val else None

    def train_dataloader(self) -> StepLoader:
        return self.step_loader(self.train.of_step, self.train.samples)

    def val_dataloader(self) -> Iterable[Batch]:
        if not self.val:
            return []
        return self.shared_loader(self.val.of_validation, self.val.validation_plan(self.loop.batch_size), [])


class FinetuneModule(Task):
    def __init__(self, config: FinetuneConfig, network: VisionModel, classes: list[str]) -> None:
        super().__init__(config.train)
        self.config, self.network, self.classes = config, network, classes
        self.task = task_named(config.task)
        self.monitor = self.task.main_score

    def parameter_groups(self) -> list[dict[str, Any]]:
        loop, layers = self.config.train, self.network.pretrained_layers()
        decay, muon = loop.layer_decay, loop.optimizer == "muon"
        kernels = self.network.hidden_kernels()
        others = {*kernels, *(parameter for layer in layers for parameter in layer)}
        head = [parameter for parameter in self.network.parameters() if parameter not in others]
        groups = parameter_groups(self, head, self.config.head.lr, loop.weight_decay)
        if kernels:
            rates = {"lr": self.config.head.lr, "weight_decay": loop.weight_decay}
            groups.append({"params": kernels, "rule": "muon", "batch_size": DENSE_BATCH, **rates})
        for depth, layer in enumerate(reversed(layers)):
            groups += parameter_groups(self, layer, loop.lr * decay**depth, loop.weight_decay, muon)
        return groups

    def completed(self, batch: Batch) -> Batch:
        return batch | {"targets": self.task.in_few_shapes(batch["targets"])} if self.replays else batch

    def loss_of(self, batch: Batch) -> Figures:
        pixels, targets, image = batch["pixels"], batch["targets"], self.config.image
        if (image.min_crop or 1) < 1 or image.flip:
            views = random_views(len(pixels), image.min_crop or 1, bool(image.flip), pixels.device)
            targets = self.task.augment(targets, views, self.network.image.size)
            pixels = apply_views(pixels, views)
        return {"loss": self.network.loss(pixels, targets)}

    def on_validation_epoch_start(self) -> None:
        self._scorer = self.task.scorer(self.classes, min_score=None)
        self._has_scored = False

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        predictions = predictions_of(self.task, self.network, batch, self.loop.batch_size)
        for predicted, truths in from_all_ranks((predictions, batch["truths"])):
            if truths:
                self._scorer.update(predicted, truths)
                self._has_scored = True

    def on_validation_epoch_end(self) -> None:
        if self._has_scored:
            scores = self._scorer.compute()
            self.publish({name: score for name, score in scores.items() if isinstance(score, float)})
