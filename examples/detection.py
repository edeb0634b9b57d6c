"""Fine-tune a detector and draw its boxes: python examples/detection.py runs/a train.json val.json photos runs/boxes"""

import sys

import queuepretrain as qp

if __name__ == "__main__":
    init, train, val, photos, out = sys.argv[1:]
    run = qp.finetune(task="detection", init=init, data={"train": train, "val": val}, out=out)
    print(f"map_50 {run.metrics['map_50']:.3f}")
    for result in qp.predict(run, photos, draw=run.path / "drawn"):
        print(result["picture"], [item["label"] for item in result["objects"]])
