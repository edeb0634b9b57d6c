"""A finished job's score before and after training, and its report, on the validation set that its run used."""

import gc
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import queuepretrain as qp
from queuepretrain.data.splits import Splits
from queuepretrain.errors import UserError
from queuepretrain.files import atomic
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.evaluation.exam import Detail, Exam
from queuepretrain.inference.evaluation.finetuned import FinetunedExam
from queuepretrain.inference.evaluation.report import write_report
from queuepretrain.inference.evaluation.results import comparison
from queuepretrain.inference.evaluation.retrieval import RetrievalExam
from queuepretrain.inference.zero_shot import classify
from queuepretrain.metrics.retrieval import retrieval_scores
from queuepretrain.models.description import DualEncoderDescription, FinetunedDescription
from queuepretrain.models.folder import ModelFolder
from queuepretrain.server.plans import settings_of
from queuepretrain.server.store import EVALUATION
from queuepretrain.server.worker.inspection import read_data
from queuepretrain.tasks.splits import AnnotatedSplits

GUESSES = 20

Before = tuple[float | None, str]  # the score, and what got it


def write_evaluation(plan: dict[str, Any], device: str) -> None:
    settings = settings_of(plan)
    splits, described = read_data(settings).splits, ModelFolder("run").description
    start, start_name = settings.get("init"), plan.get("start") or "the starting model"
    exam: Exam
    if isinstance(splits, Splits) and splits.val and splits.validates_texts:
        exam, metric = RetrievalExam.of_pairs(splits.val), "mean_recall"
    elif isinstance(splits, AnnotatedSplits) and isinstance(described, FinetunedDescription) and splits.val:
        exam, metric = FinetunedExam.of_annotated(described, splits.val), splits.task.main_score
    else:
        raise UserError("this job has no validation images with captions or labels, which a report needs")
    ours, theirs = exam.score(qp.load("run", device)), None
    gc.collect()  # the first model goes before the second comes
    result, verdict = dict(ours.scores), None
    model = _starting_model(start, device)
    if model and _does_the_same(model, described):
        theirs = exam.score(model, Detail(queries=True, mistakes=False))
        before: Before = theirs.scores[metric], start_name
    else:
        before = _by_chance(splits) if isinstance(splits, Splits) else _without_a_head(splits, model, start_name)
    if theirs:
        result["against"] = comparison(ours, theirs, start_name)
        verdict = result["against"]["difference"][metric]["verdict"]
    summary = {"metric": metric, "before": before[0], "baseline": before[1], "after": result[metric]}
    with atomic(Path(EVALUATION)) as folder:
        folder.mkdir()
        (folder / "scores.json").write_text(json.dumps(summary | {"verdict": verdict, "scores": ours.scores}))
        name = plan.get("name") or "this job"
        write_report(folder / "report.html", result, name, "the job's validation set", ours, theirs)


def _starting_model(start: str | None, device: str) -> "qp.LoadedModel | None":
    """None for random weights or a bare image encoder, which give no answers."""
    try:
        return qp.load(start, device) if start and start != "random" else None
    except UserError:
        return None


def _does_the_same(model: "qp.LoadedModel", ours: DualEncoderDescription | FinetunedDescription) -> bool:
    theirs = model.folder.description
    if isinstance(theirs, DualEncoderDescription):
        return isinstance(ours, DualEncoderDescription) and not theirs.images_only
    return isinstance(ours, FinetunedDescription) and (theirs.task, theirs.classes) == (ours.task, ours.classes)


def _by_chance(splits: Splits) -> Before:
    """Towers that were never trained together match at random."""
    assert splits.val
    val, chance = splits.val, torch.Generator().manual_seed(0)
    recalls = []
    for _ in range(GUESSES if len(val) < 2000 else 1):
        vectors = [torch.randn(len(side), 16, generator=chance) for side in (val.images, val.texts)]
        images, texts = map(torch.nn.functional.normalize, vectors)
        recalls.append(retrieval_scores(images, texts, torch.from_numpy(val.rows))["mean_recall"])
    return sum(recalls) / len(recalls), "guessing at random"


def _without_a_head(splits: AnnotatedSplits, start: "qp.LoadedModel | None", start_name: str) -> Before:
    assert splits.val
    val, task = splits.val, splits.task
    if task.main_score != "accuracy":
        return None, "its head is new, so it gave no answers before training"
    truths = [task.truth(target) for target in val.targets]
    if isinstance(start, Embedder) and start.reads_text and not task.takes_question:
        readable = start.encode_images(val.images, lambda *_: None).isfinite().all(1).nonzero()[:, 0].tolist()
        answers = classify(start, [val.images[row] for row in readable], val.classes)
        right = [val.classes.index(one["label"]) == truths[row] for row, one in zip(readable, answers, strict=True)]
        return sum(right) / len(right), f"{start_name}, given only the class names"
    ((commonest, _),) = Counter(map(task.truth, splits.train.targets)).most_common(1)
    return truths.count(commonest) / len(truths), "always giving the commonest answer"
