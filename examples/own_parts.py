"""Your own loss, augmentation, logger and callback: python examples/own_parts.py micro pairs.csv runs/mine"""

import sys

import pytorch_lightning as pl
import torch
from torchvision.transforms import v2

import queuepretrain as qp


class HardestNegative(torch.nn.Module):
    """Each image should be nearer its own text than any other, by a margin."""

    def forward(self, image, text, ids):
        similarity = image @ text.T
        shares_a_side = (ids[:, None] == ids[None]).any(2)
        gap = similarity.diagonal() - similarity.masked_fill(shares_a_side, -1).amax(1)
        return (0.2 - gap).relu().mean(), {"gap": gap.mean()}


if __name__ == "__main__":
    preset, table, out = sys.argv[1:]
    run = qp.pretrain(
        preset,
        data={"train": table},
        out=out,
        loss=HardestNegative(),
        augment=v2.ColorJitter(brightness=0.2),
        logger=pl.loggers.CSVLogger(out),
        callbacks=[pl.callbacks.EarlyStopping("val/mean_recall", mode="max")],
    )
    print(f"gap {run.history()[0]['train/gap']:.3f}, mean recall {run.metrics['mean_recall']:.1f}")
