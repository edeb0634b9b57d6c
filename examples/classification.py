"""Fine-tune on class folders: python examples/classification.py runs/a flowers/train flowers/val runs/flowers"""

import sys

import queuepretrain as qp

if __name__ == "__main__":
    init, train, val, out = sys.argv[1:]
    run = qp.finetune(task="classification", init=init, data={"train": train, "val": val}, out=out)
    print(f"accuracy {run.metrics['accuracy']:.3f}")
    for result in qp.predict(run, val)[:5]:
        print(result["image"], result["label"], f"{result['score']:.2f}")
