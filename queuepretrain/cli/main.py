"""Runs a verb: results to stdout, progress to stderr, and a user's mistake as one message with exit code 2."""

import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import queuepretrain
from queuepretrain.cli.parser import build_parser
from queuepretrain.cli.text import as_text, evaluation_text, matches_text, starts_text
from queuepretrain.config.launch import is_first_rank
from queuepretrain.errors import TrainingDivergedError, TrainingInterrupted, UserError
from queuepretrain.inference.wording import safe_lines
from queuepretrain.process import leave_quickly, tune_process

SETTING = re.compile(r"(?!-)[^/=]*=")  # not a flag, a path or a URL


class _SafeFormatter(logging.Formatter):
    """A warning may quote a file's name or a cell."""

    def format(self, record: logging.LogRecord) -> str:
        return safe_lines(super().format(record))


def run() -> None:
    """The program's entry point; `main` is the part that leaves the process alone."""
    tune_process()
    leave_quickly(main(sys.argv[1:]))


def split_settings(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Settings are set aside first, or `--sizes 0 256 out=runs/s` would take `out=runs/s` for a size."""
    takes_settings = bool(argv) and argv[0] in ("pretrain", "sweep", "finetune", "submit")
    words: list[str] = []
    settings: list[str] = []
    for before, word in itertools.pairwise(["", *argv]):
        is_setting = takes_settings and SETTING.match(word) and before not in ("--vary", "--name")
        (settings if is_setting else words).append(word)
    return words, settings


def main(argv: Sequence[str]) -> int:
    parser = build_parser()
    words, settings = split_settings(argv)
    arguments = vars(parser.parse_args(words))
    logger, handler = logging.getLogger("queuepretrain"), logging.StreamHandler()
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    handler.setFormatter(_SafeFormatter())
    logger.addHandler(handler)
    logger.propagate = False
    try:
        return _carry_out(arguments.pop("function"), arguments.pop("json", False), arguments, settings)
    except (UserError, OSError, TrainingDivergedError) as error:
        print(safe_lines(f"error: {error}"), file=sys.stderr)
        return error.exit_code if isinstance(error, TrainingDivergedError) else 2
    except TrainingInterrupted as stop:
        return int(stop.code or 1)
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _carry_out(function: str, as_json: bool, arguments: dict[str, Any], settings: list[str]) -> int:
    if settings:
        from queuepretrain.config.loader import parse_overrides

        overrides = parse_overrides(settings)
        if flags := sorted(overrides.keys() & {"sizes", "seeds", "methods", "batch_sizes", "vary", "resolve"}):
            raise UserError(f"{flags[0]} is not a setting: see queuepretrain {function} --help")
        arguments |= overrides
    if arguments.pop("print_config", False):
        from queuepretrain.config.loader import to_yaml

        print(to_yaml(getattr(queuepretrain, f"{function}_config")(resolve=True, **arguments)), end="")
        return 0
    if function == "finetune" and _is_a_comparison(arguments):
        function = "compare_inits"
    result = getattr(queuepretrain, function)(**arguments)
    if result is None or not is_first_rank():
        return 0
    if isinstance(result, os.PathLike):
        result = getattr(result, "metrics", {}) | {"out": os.fspath(result)}
    elif function == "embed":
        result = {name: list(array.shape) for name, array in result.items()} | {"out": arguments["out"]}
    if as_json:
        print(json.dumps(result))
    elif function == "search":
        print(matches_text(result))
    elif function == "evaluate":
        print(evaluation_text(result, arguments["run"]))
    elif function == "compare_inits":
        print(starts_text(result))
    else:
        print(as_text(result))
    return 1 if function in ("check_data", "doctor") and result["problems"] else 0


def _is_a_comparison(arguments: dict[str, Any]) -> bool:
    from queuepretrain.commands.finetune import inits_in
    from queuepretrain.config.loader import read_settings

    init = arguments.get("init") or read_settings(arguments.get("preset")).get("init")
    return "seeds" in arguments or len(inits_in(init)) > 1
