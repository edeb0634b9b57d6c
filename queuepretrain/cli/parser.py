"""The verbs and their arguments. Each argument has the name of a parameter of the verb's Python function."""

import argparse

from queuepretrain import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="queuepretrain", description="Image-text pretraining for one small GPU.")
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(metavar="VERB", required=True)

    demo = _verb(verbs, "demo", "train on generated scenes and show retrieval results")
    demo.add_argument("--out", metavar="DIR", help="default: runs/demo")

    pretrain = _verb(verbs, "pretrain", "train an image tower and a text tower on captioned images")
    _add_settings(pretrain)
    pretrain.add_argument("--print-config", action="store_true", help="show the resolved settings and stop")

    finetune = _verb(verbs, "finetune", "train a classifier, detector or segmenter from an encoder")
    finetune.add_argument("preset", nargs="?", metavar="FILE.yaml")
    finetune.add_argument("--print-config", action="store_true", help="show the resolved settings and stop")
    finetune.epilog = "Then settings as key=value: task=classification init=runs/a data.train=flowers out=runs/b"

    sweep = _verb(verbs, "sweep", "compare queue sizes, methods and batch sizes")
    _add_settings(sweep)
    sweep.add_argument("--sizes", nargs="+", type=int, metavar="K", help="queue sizes; default: 0 256 1024 4096")
    sweep.add_argument("--methods", nargs="+", choices=["corrected", "plain", "momentum"])
    sweep.add_argument("--batch-sizes", nargs="+", type=int, metavar="B", help="each sees the same number of pairs")
    sweep.add_argument("--seeds", type=int, metavar="N", help="runs of each combination; default: 3")

    evaluate = _model_verb(verbs, "evaluate", "score a model on a data set")
    _add_data(evaluate)
    _add_templates(evaluate)

    embed = _model_verb(verbs, "embed", "write a unit vector for each row's image and text")
    _add_data(embed)
    embed.add_argument("--out", required=True, metavar="X.npz")
    embed.add_argument("--keep-going", action="store_true", help="give unreadable images rows of NaN")

    predict = _model_verb(verbs, "predict", "answer for each image")
    predict.add_argument("images", nargs="+", metavar="IMAGE", help="files or folders")
    predict.add_argument("--labels", nargs="+", metavar="NAME", help="the classes to choose among, zero-shot")
    _add_templates(predict)
    predict.add_argument("--draw", metavar="DIR", help="also write each image with its answer drawn on it")
    predict.add_argument("--min-score", type=float, help="of a detected object; default: 0.4")

    export = _verb(verbs, "export", "write a model for another library, and check it there")
    export.add_argument("run", metavar="RUN", help="a run folder or a model folder")
    export.add_argument("--to", required=True, choices=["timm", "transformers", "open_clip", "onnx"])
    export.add_argument("--out", required=True, metavar="DIR")

    data = verbs.add_parser("data", help="look after data sets").add_subparsers(metavar="ACTION", required=True)
    check = _verb(data, "check", "report what is wrong with a set; exit 1 if anything is", "check_data")
    _add_data(check)
    check.add_argument("--val", metavar="DATA", help="also check this set, and that it shares no image")
    return parser


def _verb(verbs: argparse._SubParsersAction, name: str, summary: str, function: str = "") -> argparse.ArgumentParser:
    verb = verbs.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
    verb.add_argument("--json", action="store_true", help="print the result as JSON")
    verb.set_defaults(function=function or name)
    return verb


def _model_verb(verbs: argparse._SubParsersAction, name: str, summary: str) -> argparse.ArgumentParser:
    verb = _verb(verbs, name, summary)
    verb.add_argument("run", metavar="RUN", help="a run folder or a model folder")
    verb.add_argument("--device", choices=["auto", "cpu", "cuda"])
    verb.add_argument("--precision", choices=["fp32", "auto", "bf16", "fp16"], help="default: fp32; auto is faster")
    return verb


def _add_settings(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("preset", nargs="?", metavar="PRESET|FILE.yaml", help="micro, tiny or deit_roberta (default)")
    verb.epilog = "Then settings as key=value, such as: data.train=pairs.csv out=runs/a queue.size=4096"


def _add_data(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("data", metavar="DATA", help="a table, a folder, a COCO file or shards")
    for role in ("image", "text", "label"):
        verb.add_argument(f"--{role}-column", metavar="NAME")
    verb.add_argument("--encoding", help="of the table; default: utf-8")
    verb.add_argument("--image-root", metavar="DIR", help="where relative image paths start")
    verb.add_argument("--max-skipped", metavar="SHARE", help="of unreadable images; default: 0.1")


def _add_templates(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--templates", nargs="+", metavar="TEXT", help="zero-shot prompts, such as 'a photo of a {}'")
