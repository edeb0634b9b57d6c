"""Score a model with the metrics that fit it and the data."""

import gc
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from queuepretrain.commands.load import load
from queuepretrain.config.data import Data, ReadConfig, as_source
from queuepretrain.config.loader import validate
from queuepretrain.config.schema import InferencePrecision
from queuepretrain.data import remote

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def evaluate(
    run: PathLike,
    data: object,
    templates: Sequence[str] | None = None,
    device: str = "auto",
    precision: InferencePrecision = "fp32",
    beams: int | None = None,
    *,
    against: PathLike | None = None,
    by: str | None = None,
    report: PathLike | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Retrieval recall in %; zero-shot accuracy and a fine-tuned model's scores from 0 to 1.

    `against` names another model, and adds its scores and the differences with their 95% intervals. `by` names a
    column, and adds the scores of each of its groups. `report` names an HTML file to write, with the worst mistakes.
    Each adds the key of its own name.
    """
    config, source = validate(ReadConfig, reading), as_source(data)
    from queuepretrain.inference.evaluation.choice import Asked, exams_for
    from queuepretrain.inference.evaluation.exam import Detail
    from queuepretrain.inference.evaluation.report import check_target, write_report
    from queuepretrain.inference.evaluation.results import comparison, group_scores
    from queuepretrain.models.folder import ModelFolder

    page = None if report is None else Path(report).expanduser()
    if page:
        check_target(page)
    names = [os.fspath(name) for name in (run, against) if name is not None]
    models = [(name, ModelFolder(name).description) for name in names]
    exams = exams_for(models, Asked(source, config, by, templates, beams))

    detail = Detail(queries=any(option is not None for option in (against, by, report)), mistakes=page is not None)
    ours, theirs = exams[0].score(load(run, device, precision), detail), None
    result = dict(ours.scores)
    if against is not None:
        gc.collect()  # the first model goes before the second comes
        log.info("scoring %s", names[1])
        theirs = exams[1].score(load(against, device, precision), detail._replace(mistakes=False))
        result["against"] = comparison(ours, theirs, names[1])
    if groups := exams[0].groups:
        result["by"] = {"column": by, "groups": group_scores(groups, ours, theirs)}
    if page:
        write_report(page, result, names[0], _name_of(source), ours, theirs)
        result["report"] = str(page)
    return result


def _name_of(data: Data) -> str:
    return ", ".join(remote.shown(str(part)) for part in (data if isinstance(data, list) else [data]))
