"""The verbs and their arguments. Each argument has the name of a parameter of the verb's Python function."""

import argparse
from typing import get_args

from queuepretrain import __version__
from queuepretrain.config.names import DeviceName, TaskName
from queuepretrain.formats.names import FORMAT_NAMES

RUN_HELP = "a run folder, a model folder, or a published CLIP or SigLIP by its hub name or folder"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="queuepretrain", description="Image-text pretraining for one small GPU.")
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(metavar="VERB", required=True)

    demo = _verb(verbs, "demo", "train on generated scenes and show retrieval results")
    demo.add_argument("--out", metavar="DIR", help="default: runs/demo")

    _verb(verbs, "doctor", "show what this machine can run, and how to mend it; exit 1 if anything is wrong")

    pretrain = _verb(verbs, "pretrain", "train an image tower and a text tower on captioned images")
    _add_settings(pretrain)
    pretrain.add_argument("--print-config", action="store_true", help="show the resolved settings and stop")

    finetune = _verb(verbs, "finetune", "train a classifier, detector, segmenter or question answerer from an encoder")
    finetune.add_argument("preset", nargs="?", metavar="FILE.yaml")
    finetune.add_argument("--print-config", action="store_true", help="show the resolved settings and stop")
    finetune.add_argument("--seeds", type=int, metavar="N", help="with init=A,B,...: runs from each; default: 1")
    finetune.epilog = "Then settings as key=value: task=classification init=runs/a data.train=flowers out=runs/b"

    sweep = _verb(verbs, "sweep", "compare queue sizes, or any other settings")
    _add_settings(sweep)
    sweep.add_argument("--sizes", nargs="+", type=int, metavar="K", help="queue sizes; default: 0 256 1024 4096")
    sweep.add_argument("--methods", nargs="+", choices=["corrected", "plain", "momentum"])
    sweep.add_argument("--batch-sizes", nargs="+", type=int, metavar="B", help="each sees the same number of pairs")
    sweep.add_argument("--vary", action="append", metavar="KEY=A,B", help="any setting's values; may be repeated")
    sweep.add_argument("--seeds", type=int, metavar="N", help="runs of each combination; default: 3")

    evaluate = _model_verb(verbs, "evaluate", "score a model on a data set")
    _add_data(evaluate)
    _add_templates(evaluate)
    evaluate.add_argument("--against", metavar="OTHER", help="also score this model, and say if the two really differ")
    evaluate.add_argument("--by", metavar="COLUMN", help="also score each group of this column of the table")
    evaluate.add_argument("--report", metavar="X.html", help="also write a page with the scores and the worst queries")
    evaluate.add_argument("--beams", type=int, metavar="N", help="for a CoCa's captions; default: 3")

    embed = _model_verb(verbs, "embed", "write a unit vector for each row's image and text")
    _add_data(embed)
    embed.add_argument("--out", required=True, metavar="X.npz|X.parquet")
    embed.add_argument("--keep-going", action="store_true", help="give unreadable images rows of NaN")

    search = _model_verb(verbs, "search", "find the images that best match a text or an image")
    _add_data(search, "a table, a folder, shards, or a file of `embed`")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--text")
    query.add_argument("--image", metavar="FILE")
    search.add_argument("--top", "-k", type=int, metavar="K", help="default: 10")
    search.add_argument("--sheet", metavar="X.png", help="also draw the matches")

    predict = _model_verb(verbs, "predict", "answer for each image")
    predict.add_argument("images", nargs="+", metavar="IMAGE", help="files or folders")
    predict.add_argument("--labels", nargs="+", metavar="NAME", help="the classes to choose among, zero-shot")
    _add_templates(predict)
    predict.add_argument("--draw", metavar="DIR", help="also write each image with its answer drawn on it")
    predict.add_argument("--min-score", type=float, help="of a box or a label; default: the best in validation")
    predict.add_argument("--question", help="for a task=vqa model")
    captions = predict.add_argument_group("captions, from a CoCa run")
    captions.add_argument("--beams", type=int, metavar="N", help="default: 3; 1 is greedy")
    captions.add_argument("--top-k", type=int, metavar="K", help="sample among the likeliest K tokens")
    captions.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    captions.add_argument("--temperature", type=float, help="of sampling; default: 1")
    captions.add_argument("--seed", type=int, help="of sampling; default: 0")
    captions.add_argument("--prefix", metavar="TEXT", help="continue this")
    captions.add_argument("--max-tokens", type=int, metavar="N", help="default: 40")

    export = _verb(verbs, "export", "write a model for another library, and check it there")
    export.add_argument("run", metavar="RUN", help=RUN_HELP)
    export.add_argument("--to", required=True, choices=FORMAT_NAMES)
    export.add_argument("--out", required=True, metavar="DIR")
    export.add_argument("--int8", action="store_true", help="with --to onnx: 8-bit weights, checked on recall")
    export.add_argument("--data", metavar="DATA", help="the pairs to check --int8 on; default: the run's validation")

    _add_data_verbs(
        verbs.add_parser("data", help="look after data sets").add_subparsers(metavar="ACTION", required=True)
    )
    _add_server_verbs(verbs)
    return parser


def _add_data_verbs(data: argparse._SubParsersAction) -> None:
    check = _verb(data, "check", "report what training would read; exit 1 if anything is wrong", "check_data")
    _add_data(check)
    check.add_argument("--val", metavar="DATA", help="also check this set, and that it shares no image")
    check.add_argument("--task", choices=get_args(TaskName), help="read it as `finetune` would")
    check.add_argument("--classes", nargs="+", metavar="NAME", help="as data.classes, with --task")
    check.add_argument("--ignore-index", metavar="N", help="as data.ignore_index, with --task")

    pack = _verb(data, "pack", "write a set as shuffled, resized webdataset shards", "pack_data")
    _add_data(pack)
    pack.add_argument("--out", required=True, metavar="DIR")
    pack.add_argument("--size", type=int, metavar="PX", help="of an image's shorter side, at most; default: 256")
    pack.add_argument("--shard-size", type=int, metavar="N", help="samples a shard, at most; default: 2000")

    clicks = _verb(data, "clicks", "count a search log's click rates between images", "count_clicks")
    clicks.add_argument("log", metavar="LOG", help="CSV, JSON Lines or Parquet, with a row for each result shown")
    clicks.add_argument("--out", required=True, metavar="pairs.csv")
    clicks.add_argument("--min-showings", type=int, metavar="N", help="leave out rates from fewer; default: 1")
    clicks.add_argument("--unclicked", action="store_true", help="also write the pairs whose rates are both 0")
    _add_reading(clicks, ("search-id", "query", "query-image", "image", "clicked"))


def _add_server_verbs(verbs: argparse._SubParsersAction) -> None:
    serve = _verb(verbs, "serve", "train for remote clients, and serve the finished models")
    serve.add_argument("--port", type=int, help="default: 8000")
    serve.add_argument("--host", help="default: 127.0.0.1")
    serve.add_argument("--folder", metavar="DIR", help="for jobs and their state; default: runs/server")
    serve.add_argument("--presets", nargs="+", metavar="PRESET|FILE.yaml", help="to offer; default: all built in")
    serve.add_argument("--device", choices=get_args(DeviceName), help="for finished models; default: cpu")
    serve.add_argument("--limit", nargs="+", dest="limits", metavar="NAME=N", help="such as upload_gb=200 steps=5000")

    submit = _verb(verbs, "submit", "train on a server, and fetch the model")
    submit.add_argument("url", metavar="URL")
    submit.add_argument("data", nargs="?", metavar="DATA", help="a table, a folder or shards")
    submit.add_argument("--out", metavar="DIR", help="for the model; without it, the job is left running there")
    submit.add_argument("--preset", metavar="NAME", help="default: the server's first")
    submit.add_argument("--job", metavar="ID", help="re-attach to this job, in place of DATA")
    submit.add_argument("--name", help="to show in the list of jobs")
    submit.add_argument("--to", choices=FORMAT_NAMES, help="default: model")
    submit.epilog = "Then settings as key=value: data.val=val.csv train.steps=500, or task=detection init=JOB_ID"


def _verb(verbs: argparse._SubParsersAction, name: str, summary: str, function: str = "") -> argparse.ArgumentParser:
    verb = verbs.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
    verb.add_argument("--json", action="store_true", help="print the result as JSON")
    verb.set_defaults(function=function or name)
    return verb


def _model_verb(verbs: argparse._SubParsersAction, name: str, summary: str) -> argparse.ArgumentParser:
    verb = _verb(verbs, name, summary)
    verb.add_argument("run", metavar="RUN", help=RUN_HELP)
    verb.add_argument("--device", choices=get_args(DeviceName))
    verb.add_argument(
        "--precision", choices=["fp32", "auto", "bf16", "fp16", "int8"], help="default: fp32; auto and int8 are faster"
    )
    return verb


def _add_settings(verb: argparse.ArgumentParser) -> None:
    verb.add_argument(
        "preset", nargs="?", metavar="PRESET|FILE.yaml", help="such as tiny or coca; default: deit_roberta"
    )
    verb.epilog = "Then settings as key=value, such as: data.train=pairs.csv out=runs/a queue.size=4096"


def _add_data(
    verb: argparse.ArgumentParser, kinds: str = "a table, a folder, Parquet, shards, a pattern or a URL"
) -> None:
    verb.add_argument("data", metavar="DATA", help=kinds)
    _add_reading(verb, ("image", "text", "label"))
    verb.add_argument("--max-skipped", metavar="SHARE", help="of unreadable images; default: 0.1")


def _add_reading(verb: argparse.ArgumentParser, roles: tuple[str, ...]) -> None:
    for role in roles:
        verb.add_argument(f"--{role}-column", metavar="NAME")
    verb.add_argument("--encoding", help="of the table; default: utf-8")
    verb.add_argument("--image-root", metavar="DIR", help="where relative image paths start")


def _add_templates(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--templates", nargs="+", metavar="TEXT", help="zero-shot prompts, such as 'a photo of a {}'")
