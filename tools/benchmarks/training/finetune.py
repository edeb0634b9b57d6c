"""Time each head's training and prediction against a plain timm and torchvision script with the same model.

    python -m tools.benchmarks finetune runs/flowers runs/blood runs/streets

Each argument is a finished fine-tuning run with a validation set; its model, data and batch size are used.
"""

import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

import queuepretrain as qp
from queuepretrain.models.hardware import autocast, choose_dtype
from queuepretrain.tasks.splits import read_annotated_splits
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import print_table, steady

STEPS, IMAGES_TO_PREDICT = 30, 96
CPU = torch.device("cpu")


def plain_network(run: Path) -> torch.nn.Module:
    """The same weights and head, with timm's own forward pass for the encoder."""
    network = qp.load(run, "cpu").network
    tower, stride = network.image, network.image.stride
    tower.takes_shortcut = False
    assert tower.stride == stride
    return network


def plain_training_rate(run: Path, config, data) -> float:
    network = plain_network(run).train()
    crop = v2.RandomResizedCrop(network.image.size, (config.image.min_crop, 1))
    steps = [v2.ToImage(), crop, v2.RandomHorizontalFlip()]
    transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes()] if config.task == "detection" else steps)

    def sample(row):
        image, target = Image.open(data.images[row]).convert("RGB"), data.targets[row]
        if config.task == "detection":
            boxes = tv_tensors.BoundingBoxes(target.boxes, format="XYXY", canvas_size=image.size[::-1])
            return transform(image, {"boxes": boxes, "labels": torch.from_numpy(target.labels)})
        return transform(image, tv_tensors.Mask(target.indices()[None]) if config.task == "segmentation" else target)

    def collate(rows):
        images, targets = zip(*map(sample, rows), strict=True)
        return torch.stack(images), targets if config.task == "detection" else torch.utils.data.default_collate(targets)

    batch, rows = config.train.batch_size, range(len(data))
    loader = DataLoader(rows, batch, sampler=RandomSampler(rows, num_samples=STEPS * batch), collate_fn=collate)
    optimizer, marks = torch.optim.AdamW(network.parameters(), 1e-4, fused=True), [time.perf_counter()]
    for pixels, targets in islice(loader, STEPS):
        with autocast(CPU, choose_dtype("auto", CPU)):
            loss = network.loss(pixels, targets)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        marks.append(time.perf_counter())
    return steady(list(batch / np.diff(marks)))


def prediction_rates(run: Path, paths: list[str]) -> tuple[float, float]:
    network, model = plain_network(run), qp.load(run, "cpu")
    transform = v2.Compose([v2.Resize(network.image.size), v2.ToImage()])

    @torch.inference_mode()
    def plain():
        for start in range(0, len(paths), 16):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + 16]]
            network.predict(torch.stack([transform(image) for image in images]), [image.size for image in images])

    rates = []
    for function in (plain, lambda: model.predict(paths)):
        started = time.perf_counter()
        function()
        rates.append(len(paths) / (time.perf_counter() - started))
    return rates[0], rates[1]


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    rows = []
    for run in parser.parse_args().runs:
        config = qp.finetune_config(run / "config.yaml")
        splits = read_annotated_splits(config)
        with tempfile.TemporaryDirectory() as out:
            loop = {"steps": STEPS, "log_every": 1}
            short = qp.finetune(run / "config.yaml", out=out, data={"val": None, "holdout": 0}, train=loop)
            ours = steady([line["train/images_per_second"] for line in short.history()])
        training = plain_training_rate(run, config, splits.train), ours
        for work, (plain, ours) in (
            ("training", training),
            ("prediction", prediction_rates(run, splits.val.images[:IMAGES_TO_PREDICT])),
        ):
            rows.append([config.task, work, f"{plain:.0f}", f"{ours:.0f}", f"{ours / plain:.2f}"])
    print_table(["task", "work", "plain images/s", "ours images/s", "ratio"], rows)
