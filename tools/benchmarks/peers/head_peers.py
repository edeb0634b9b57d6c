"""The usual scripts on an ImageNet ResNet-18: timm's classifier, torchvision's detectors, and smp's segmenters.

One process trains one peer until its time is up, keeps its best step on the slice, and then scores it off the clock.
None of the libraries ships a training command, so this is the loop of their tutorials, with the photos kept in memory,
bf16 where the CPU has it, channels-last and fused AdamW.
"""

import copy
import json
import math
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision import tv_tensors
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms import v2

from queuepretrain.models.hardware import autocast, choose_dtype
from tools.benchmarks.shared.labelled_sets import CAMVID_VOID, Record

RESNET = "resnet18.a1_in1k"
CPU = torch.device("cpu")
WARMUP, VALIDATIONS, SCORED_AT_ONCE = 0.1, 3, 8
NORMALISE = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Plan(NamedTuple):
    peer: str
    task: str
    classes: list[str]
    tables: list[str]  # to train on, to choose by, and to report on
    size: list[int]  # height and width, as ours had
    batch_size: int
    rate: float
    seed: int
    started: float  # by time.time(), before this process was
    seconds: float
    result: str


def build(plan: Plan) -> nn.Module:
    classes = len(plan.classes)
    if plan.task == "classification":
        return timm.create_model(RESNET, pretrained=True, num_classes=classes)
    weights = timm.create_model(RESNET, pretrained=True, num_classes=0).state_dict()
    if plan.task == "segmentation":
        import segmentation_models_pytorch as smp

        model = smp.create_model(plan.peer, "resnet18", encoder_weights=None, classes=classes)
        model.encoder.load_state_dict(weights)
        return model
    is_fcos = plan.peer == "fcos"
    levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)} if is_fcos else {}
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=3, **levels)
    backbone.body.load_state_dict(weights)
    sizes = {"min_size": min(plan.size), "max_size": max(plan.size)}
    if is_fcos:
        return detection.FCOS(backbone, classes + 1, score_thresh=0.05, **sizes)
    # The default anchors and numbers of proposals are for photos of 800 px.
    anchors = AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), ((0.5, 1.0, 2.0),) * 5)
    proposals = {"rpn_post_nms_top_n_train": 500, "rpn_post_nms_top_n_test": 300, "box_batch_size_per_image": 128}
    return detection.FasterRCNN(backbone, classes + 1, rpn_anchor_generator=anchors, **proposals, **sizes)


@cache
def decoded(file: str, mode: str | None) -> Tensor:
    with Image.open(file) as image:
        return torchvision.transforms.functional.pil_to_tensor(image.convert(mode) if mode else image)


def sample(record: Record, plan: Plan) -> tuple[Tensor, Any]:
    image = tv_tensors.Image(decoded(record["image"], "RGB"))
    if plan.task == "classification":
        return image, plan.classes.index(record["label"])
    if plan.task == "segmentation":
        return image, tv_tensors.Mask(decoded(record["mask"], None)[0])
    corners = torchvision.ops.box_convert(torch.tensor(record["objects"]["bbox"]).view(-1, 4), "xywh", "xyxy")
    labels = torch.tensor([plan.classes.index(name) + 1 for name in record["objects"]["category"]], dtype=torch.long)
    return image, {
        "boxes": tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.shape[1:]),
        "labels": labels,
    }


def input_size(plan: Plan) -> list[int]:
    """smp's decoders need multiples of 32."""
    return [math.ceil(side / 32) * 32 for side in plan.size] if plan.task == "segmentation" else plan.size


def as_batch(images: list[Tensor]) -> Tensor:
    return NORMALISE(torch.stack(images) / 255).contiguous(memory_format=torch.channels_last)


def training_batches(records: list[Record], plan: Plan) -> Iterator[tuple[list[Tensor], list[Any]]]:
    height, width = size = input_size(plan)
    crop = v2.RandomResizedCrop(size, (0.5, 1), (0.75 * width / height, 1.33 * width / height))
    boxes = [v2.SanitizeBoundingBoxes()] if plan.task == "detection" else []
    transform, batch_size = v2.Compose([crop, v2.RandomHorizontalFlip(), *boxes]), min(plan.batch_size, len(records))
    while True:
        for rows in torch.randperm(len(records)).split(batch_size)[: len(records) // batch_size]:
            images, targets = zip(*(transform(*sample(records[row], plan)) for row in rows), strict=True)
            yield list(images), list(targets)


def loss_of(model: nn.Module, images: list[Tensor], targets: list[Any], task: str) -> Tensor:
    if task == "detection":
        return sum(model([image / 255 for image in images], targets).values())
    logits = model(as_batch(images)).float()
    if task == "classification":
        return functional.cross_entropy(logits, torch.tensor(targets), label_smoothing=0.1)
    return functional.cross_entropy(logits, torch.stack(targets).long(), ignore_index=CAMVID_VOID)


@torch.no_grad()
def scores_of(model: nn.Module, records: list[Record], plan: Plan, min_score: float | None) -> dict[str, float]:
    """By the scorers that ours has, in fp32 and in the photos' own pixels."""
    from queuepretrain.config.finetuning import IGNORED
    from queuepretrain.metrics.boxes import TrueBoxes
    from queuepretrain.tasks.choice import task_named

    scorer = task_named(plan.task).scorer(plan.classes, min_score)
    model.eval()
    for start in range(0, len(records), SCORED_AT_ONCE):
        images, targets = zip(*(sample(one, plan) for one in records[start : start + SCORED_AT_ONCE]), strict=True)
        if plan.task == "detection":
            for found, true in zip(model([image / 255 for image in images]), targets, strict=True):
                found = {key: values[found["labels"] > 0] for key, values in found.items()}  # 0 is the background
                truth = TrueBoxes(true["boxes"].numpy(), true["labels"].numpy() - 1, true["labels"].numpy() < 0)
                scorer.update([found | {"labels": found["labels"] - 1}], [truth])
            continue
        logits = model(as_batch([v2.functional.resize(image, input_size(plan)) for image in images]))
        if plan.task == "classification":
            scorer.update(list(logits.softmax(1)), list(targets))
            continue
        for own, mask in zip(logits, targets, strict=True):
            guess = functional.interpolate(own[None], mask.shape, mode="bilinear")[0].max(0).indices.byte()
            scorer.update([guess], [mask.masked_fill(mask == CAMVID_VOID, IGNORED).numpy()])
    model.train()
    return {name: score for name, score in scorer.compute().items() if isinstance(score, float)}


def train(plan: Plan) -> dict[str, Any]:
    """The rate rises and falls by the clock. Time is set aside for the last validation, as ours has to do it too."""
    torch.manual_seed(plan.seed)
    records, held, val = ([json.loads(line) for line in Path(file).read_text().splitlines()] for file in plan.tables)
    model = build(plan).to(memory_format=torch.channels_last).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, plan.rate, weight_decay=0.05, fused=True)
    began, end, dtype = time.time(), plan.started + plan.seconds, choose_dtype("auto", CPU)
    steps, kept, best, validating = 0, [], None, 0.0
    for images, targets in training_batches(records, plan):
        done = min(1, (time.time() - began) / max(end - validating - began, 1e-9))
        optimizer.param_groups[0]["lr"] = plan.rate * max(0.01, min(done / WARMUP, (1 - done) / (1 - WARMUP)))
        with autocast(CPU, dtype):
            loss = loss_of(model, images, targets, plan.task)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        steps += 1
        if done >= (len(kept) + 1) / VALIDATIONS:
            before = time.time()
            kept.append(scores_of(model, held, plan, None))
            validating = time.time() - before
            if _main_score(kept[-1]) >= max(map(_main_score, kept)):
                best = kept[-1], copy.deepcopy(model.state_dict())
        if done == 1:
            break
    seconds = time.time() - plan.started
    model.load_state_dict(best[1])
    scores = scores_of(model, val, plan, best[0].get("min_score"))
    return {"seconds": seconds, "steps": steps, "rate": plan.rate, "on_slice": _main_score(best[0]), "scores": scores}


def _main_score(scores: dict[str, float]) -> float:
    return next(iter(scores.values()))


if __name__ == "__main__":
    given = Plan(**json.loads(sys.argv[1]))
    Path(given.result).write_text(json.dumps(train(given)))
