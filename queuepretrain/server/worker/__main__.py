"""A process of the server's, started in a job's folder or in an upload's. Its first argument says what it does."""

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
from queuepretrain.data.layout import boundary
from queuepretrain.errors import TrainingDivergedError, UserError
from queuepretrain.formats.names import FORMAT_NAMES
from queuepretrain.process import leave_quickly, tune_process
from queuepretrain.server.limits import Limits
from queuepretrain.server.plans import settings_of
from queuepretrain.server.store import PLAN, READING
from queuepretrain.server.worker.archives import lay_out, unwrapped
from queuepretrain.server.worker.inspection import Inspector

log = logging.getLogger("queuepretrain.server")


def check(upload: Path, limits: Limits) -> dict[str, Any]:
    plan = json.loads(Path(PLAN).read_bytes())
    settings = plan["settings"]
    is_reused = lay_out(upload, settings, limits)
    settings["data.train"] = settings.get("data.train") or str(unwrapped(Path("data")))
    Path(PLAN).write_text(json.dumps(plan))
    return Inspector(limits, upload / READING if is_reused else None).check_job(settings_of(plan))


def train() -> dict[str, Any]:
    plan = json.loads(Path(PLAN).read_bytes())
    with FileLock("../../training.lock"):  # a killed server's job may still be writing its checkpoint
        run = getattr(qp, plan["verb"])(None, **settings_of(plan))
        if plan.get("evaluate") and run.metrics.keys() - {"teacher_cosine"}:
            try:
                evaluate(run.started_with()["settings"]["train.accelerator"])
            except Exception:  # the model is whole, and whoever asks for the report gets another try
                log.exception("the report could not be written")
    return {"metrics": run.metrics}


def evaluate(device: str) -> dict[str, Any]:
    from queuepretrain.server.worker.evaluation import write_evaluation

    write_evaluation(json.loads(Path(PLAN).read_bytes()), device)
    return {}


def act(action: str, *arguments: str) -> dict[str, Any]:
    match action:
        case "survey":
            from queuepretrain.server.worker.survey import survey

            return survey()
        case "check":
            return check(Path(arguments[0]), Limits.model_validate_json(arguments[1]))
        case "train":
            return train()
        case "evaluate":
            return evaluate(arguments[0])
        case "pace":
            from queuepretrain.server.estimates.pace import operations_a_second

            return {"pace": operations_a_second(arguments[0])}
    form = next(name for name in FORMAT_NAMES if name == arguments[0])
    return dict(qp.export("run", form, f"exports/{form}", portable=True))


def stop_when_input_closes() -> None:
    """That is how the server stops a worker, since on Windows no other process can send it a signal to handle."""
    # On Windows, a thread that waits on the standard input itself blocks the loading of libraries.
    line = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(line, 1)  # it also returns if the server dies
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()


def main(*arguments: str) -> None:
    """Prints a JSON object: the result, or an `error` that is fit for the client."""
    tune_process()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("queuepretrain").setLevel(logging.INFO)
    os.environ[boundary.VARIABLE] = str(Path("data").resolve())
    with suppress(OSError):  # when memory runs out, Linux should pick this process and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    stop_when_input_closes()
    try:
        result = act(*arguments)
    except (UserError, OSError, TrainingDivergedError) as error:
        result = {"error": str(error), "status": getattr(error, "status", 422)}
    print(f"\n{json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    leave_quickly(0)
