"""Fine-tune on images/ and masks/: python examples/segmentation.py runs/a streets/train streets/val runs/streets"""

import sys
from pathlib import Path

import queuepretrain as qp

if __name__ == "__main__":
    init, train, val, out = sys.argv[1:]
    run = qp.finetune(task="segmentation", init=init, data={"train": train, "val": val}, out=out)
    print(f"miou {run.metrics['miou']:.3f}")
    mask = qp.load(run).predict(min(Path(val, "images").iterdir()))[0]["mask"]  # an array the size of the image
    print(mask.shape, sorted(set(mask.ravel().tolist())))
