"""Who else watches a run: the logger that `train.logger` names, and a user's own loggers and callbacks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger, MLFlowLogger, WandbLogger

from queuepretrain.config.launch import is_first_rank
from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.files import write_text
from queuepretrain.training.run import Run

PROJECT = "queuepretrain"


class Observers(NamedTuple):
    loggers: Sequence[Logger] = ()
    callbacks: Sequence[Callback] = ()

    @classmethod
    def of(cls, loggers: Any, callbacks: Any) -> "Observers":
        """Each is one, a list, or None."""
        return cls(_as_list(loggers, Logger), _as_list(callbacks, Callback))


def _as_list(given: Any, kind: type) -> list[Any]:
    if not given:
        return []
    items = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(item, kind) for item in items):
        raise UserError(f"expected a pytorch_lightning {kind.__name__}, or a list of them, and got {given!r}")
    return items


def named_logger(name: str | None, run: Run) -> list[Logger]:
    """A resumed run goes on under the id that it was first given."""
    if name is None or not is_first_rank():
        return []
    require(name, name)
    id_file = run.path / f"{name}_id.txt"
    known = id_file.read_text() if id_file.exists() and run.has_progress else None
    logger: Logger
    try:
        if name == "wandb":
            project = os.environ.get("WANDB_PROJECT", PROJECT)
            logger = WandbLogger(run.path.name, run.path, id=known, project=project)
            run_id = logger.experiment.id
        else:
            store = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{(run.path.parent / 'mlflow.db').as_posix()}"
            experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            logger = _MLflow(experiment, run.path.name, store, run_id=known, save_dir=None)
            run_id = logger.run_id
    except Exception as error:  # each service has its own types
        raise UserError(f"train.logger={name} could not start: {error}") from error
    write_text(id_file, str(run_id))
    return [logger]


def close_named(loggers: Sequence[Logger]) -> None:
    """Lightning leaves a W&B run open, and the process's next run would be logged into it."""
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()


class _MLflow(MLFlowLogger):
    """MLflow allows no @ in a name, and no second value for a setting, which a resumed run may have."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics({name.replace("@", "_at_"): value for name, value in metrics.items()}, step)

    def log_hyperparams(self, params: Any) -> None:
        logged = self.experiment.get_run(self.run_id).data.params
        super().log_hyperparams({name: value for name, value in params.items() if name not in logged})
