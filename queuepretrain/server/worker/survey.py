"""Reads an upload in every way that training can, to find what it is good for. It runs in the upload's own folder."""

import json
import logging
from pathlib import Path
from typing import Any

from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import Settings, setting_fields
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data import tables
from queuepretrain.data.annotations.layouts.base import NoAnnotationsError
from queuepretrain.data.layout.walk import walk
from queuepretrain.errors import UserError
from queuepretrain.server.limits import Limits, RefusalError
from queuepretrain.server.worker.archives import lay_out, unwrapped
from queuepretrain.server.worker.inspection import Inspector, JobData, read_data
from queuepretrain.tasks.splits import AnnotatedSplits

# The more that a kind asks of the files, the surer it is that they were meant for it.
KINDS: dict[str, Settings] = {
    "detection": {"task": "detection", "init": "random"},
    "segmentation": {"task": "segmentation", "init": "random"},
    "clicks": {"objective": "clicks"},
    "pairs": {},
    "classification": {"task": "classification", "init": "random"},
    "vqa": {"task": "vqa", "init": "random"},
    "multilabel": {"task": "multilabel", "init": "random"},
    "images": {"teacher.model": "any/teacher", "data.captions": False},
}
COVERED_BY = {"images": {"pairs", "clicks"}, "multilabel": {"vqa", "clicks"}}
PLAIN_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".jsonl", ".parquet")
ANNOTATIONS = (*PLAIN_TABLES, ".json", ".xml", ".yaml", ".txt")
CLASS_FOLDERS = "class folders"  # the layout's name
TABLES_LISTED = 50


def survey() -> dict[str, Any]:
    asked = json.loads(Path("asked.json").read_bytes())
    settings, limits = asked["settings"], Limits.model_validate(asked["limits"])
    Path("reading.json").unlink(missing_ok=True)
    inspector = Inspector(limits, Path() if lay_out(Path.cwd().parent, settings, limits) else None)
    settings["data.train"] = settings.get("data.train") or str(unwrapped(Path("data")))
    kinds: list[dict[str, Any]] = []
    errors: dict[str, UserError] = {}
    for kind, own in KINDS.items():
        if _is_covered(kind, kinds):
            continue
        schema = FinetuneConfig if "task" in own else PretrainConfig
        foreign = setting_fields(PretrainConfig if "task" in own else FinetuneConfig).keys() - setting_fields(schema)
        fitting = {key: value for key, value in settings.items() if key not in foreign} | own
        try:
            data = read_data(fitting)
            _refuse_a_far_fetched(kind, data)
            kinds.append(inspector.facts(data))
        except RefusalError:
            raise
        except UserError as error:
            errors[kind] = error
        except Exception as error:  # a reader that was never meant for these files must not stop the one that is
            logging.exception("cannot read the upload as %s", kind)
            errors[kind] = UserError(f"reading it so failed: {error!r:.300}")
    inspector.remember()
    files = [Path(file).relative_to(Path("data").absolute()) for file in walk("data")]
    found = [file for file in files if tables.suffix_of(file) in (*tables.TABLE_SUFFIXES, ".yaml")]
    reading = {
        "kinds": _likeliest_first(kinds),
        "refusals": {kind: str(error) for kind, error in errors.items()},
        "likeliest_refusal": _likeliest(errors, files) if "pairs" in errors and _is_misread(kinds, files) else None,
        "tables": [file.as_posix() for file in sorted(found, key=lambda file: len(file.parts))[:TABLES_LISTED]],
    }
    Path("reading.json").write_text(json.dumps(reading))
    return reading


def _is_covered(kind: str, found: list[dict[str, Any]]) -> bool:
    """Whether a kind that was found already holds all that this one would."""
    names = {facts["kind"] for facts in found if not facts.get("from_labels")}
    return bool(names & COVERED_BY.get(kind, set()))


def _refuse_a_far_fetched(kind: str, data: JobData) -> None:
    """These tasks can read such a set, but nobody means it for them."""
    splits = data.splits
    if not isinstance(splits, AnnotatedSplits):
        return
    if kind == "multilabel" and all(len(labels) == 1 for labels in splits.train.targets):
        raise UserError("every image has exactly one label")
    if kind == "vqa" and CLASS_FOLDERS in splits.skips.layouts:
        raise UserError("it takes a table of image, question and answer")


def _likeliest_first(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    classes = {facts["kind"]: facts.get("class_count", 0) for facts in found}
    combines_labels = "multilabel" in classes and classes.get("classification", 0) > classes["multilabel"]

    def doubts(facts: dict[str, Any]) -> tuple[bool, ...]:
        kind = facts["kind"]
        return kind == "images", bool(facts.get("from_labels")), kind == "classification" and combines_labels

    return sorted(found, key=doubts)


def _is_misread(found: list[dict[str, Any]], files: list[Path]) -> bool:
    """Pictures and their folders can always be read, which must not hide a fault in the table beside them."""
    has_annotations = any(file.suffix.lower() in ANNOTATIONS for file in files)
    needs_none = [facts["kind"] == "images" or facts["layout"] == CLASS_FOLDERS for facts in found]
    return all(needs_none) and (has_annotations or not found)


def _likeliest(errors: dict[str, UserError], files: list[Path]) -> str:
    """The kind that the files were probably meant for, whose refusal says what to mend."""
    for kind, error in errors.items():
        if "images are unreadable" in str(error):  # all else about it was right
            return kind
    if not any(file.suffix.lower() in PLAIN_TABLES for file in files):
        for kind in ("detection", "segmentation"):
            if not isinstance(errors[kind], NoAnnotationsError):
                return kind
    if any(file.suffix.lower() in (".xml", ".yaml") for file in files):
        return "detection"
    return "pairs"
