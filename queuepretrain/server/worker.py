"""A job's own process, started in its folder: `check` reads the upload, `train` runs it, `export` converts it."""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

import queuepretrain as qp
from queuepretrain.data.annotations.needs import NEEDS, PRETRAINING_ROLES
from queuepretrain.data.layout import boundary
from queuepretrain.data.sources.shards import is_shard
from queuepretrain.errors import TrainingDivergedError, UserError
from queuepretrain.formats.names import FORMAT_NAMES
from queuepretrain.process import tune_process
from queuepretrain.server.archives import unpack, unwrapped
from queuepretrain.server.inspection import inspect_data
from queuepretrain.server.limits import Limits
from queuepretrain.server.plans import settings_of

PLAN = "plan.json"


def check(limits: Limits) -> dict[str, Any]:
    plan = json.loads(Path(PLAN).read_bytes())
    settings, uploads = plan["settings"], sorted(Path("files").glob("[!.]*"))
    unpack(uploads, Path("data"), _shards(settings, uploads), limits)
    settings["data.train"] = settings.get("data.train") or str(unwrapped(Path("data")))
    Path(PLAN).write_text(json.dumps(plan))
    return inspect_data(plan["verb"], settings_of(plan), limits)


def _shards(settings: dict[str, Any], uploads: list[Path]) -> set[str]:
    """The .tar files that stay whole: those that a setting names, or with no data.train, those that are shards."""
    tars = [path for path in uploads if path.suffix == ".tar"]
    if not settings.get("data.train"):
        roles = NEEDS[settings["task"]].shard_roles if settings.get("task") else PRETRAINING_ROLES
        return {path.name for path in tars if roles and is_shard(path, roles)}
    named = [str(value).removeprefix("data/") for value in settings.values() if str(value).endswith(".tar")]
    has_pattern = any(set(name) & set("*{") for name in named)
    return {path.name for path in tars if has_pattern or path.name in named}


def train() -> dict[str, Any]:
    plan = json.loads(Path(PLAN).read_bytes())
    with FileLock("../../training.lock"):  # a killed server's job may still be writing its checkpoint
        run = getattr(qp, plan["verb"])(None, **settings_of(plan))
    return {"metrics": run.metrics}


def _stop_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the server's end closes, however that died
    os.kill(os.getpid(), signal.SIGTERM)


def main(action: str, argument: str) -> int:
    """Prints a JSON object: the result, or an `error` that is fit for the client."""
    tune_process()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("queuepretrain").setLevel(logging.INFO)
    os.environ[boundary.VARIABLE] = str(Path("data").resolve())
    with suppress(OSError):  # when memory runs out, Linux should pick this process and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_stop_with_the_server, daemon=True).start()
    try:
        match action:
            case "check":
                result = check(Limits.model_validate_json(argument))
            case "train":
                result = train()
            case _:
                form = next(name for name in FORMAT_NAMES if name == argument)
                result = dict(qp.export("run", form, f"exports/{form}", portable=True))
    except (UserError, OSError, TrainingDivergedError) as error:
        result = {"error": str(error), "status": getattr(error, "status", 422)}
    print(f"\n{json.dumps(result)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
