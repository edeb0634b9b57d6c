"""Zero-shot and image-to-image accuracy on labelled images, and any classifier's worst mistakes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.pairs import distinct
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.labels import labelled_columns, single_labels
from queuepretrain.errors import UserError
from queuepretrain.inference.embedder import Embedder, encode_readable
from queuepretrain.inference.evaluation.confusion import confusion_of
from queuepretrain.inference.evaluation.exam import (
    EVERYTHING,
    FOUND_SHOWN,
    Detail,
    Item,
    Miss,
    Misses,
    Outcome,
    Queries,
    Section,
    worst_first,
)
from queuepretrain.inference.evaluation.groups import read_groups, source_to_score
from queuepretrain.inference.loaded import LoadedModel
from queuepretrain.inference.zero_shot import check_templates, class_vectors
from queuepretrain.metrics.classification import classification_scores, label_ranks, label_tally
from queuepretrain.metrics.neighbours import neighbour_scores


class ZeroShotExam:
    def __init__(self, data: Data, config: ReadConfig, by: str | None, templates: Sequence[str] | None) -> None:
        check_templates(templates or ())
        self.templates, self.skips = templates, Skips(config.max_skipped)
        source = source_to_score(data, config, self.skips, labelled_columns(config), by)
        labelled = single_labels(source)
        self.images, declared = labelled.images, labelled.classes or []
        self.names, targets = distinct(declared + labelled.labels)  # a class with no image here is still a wrong answer
        self.targets = targets[len(declared) :]
        if len(self.names) < 2:
            raise UserError(f"zero-shot accuracy needs at least two classes, and there is only '{self.names[0]}'")
        self.groups = read_groups(source, by)
        self.skips.total += len(self.images) + self.skips.count
        self.skips.report(f"{len(self.images)} images", f"{len(self.names)} classes")

    def score(self, model: LoadedModel, detail: Detail = EVERYTHING) -> Outcome:
        assert isinstance(model, Embedder)
        vectors, readable = encode_readable(model, self.images, self.skips)
        scored, image_ids = readable.numpy(), distinct(self.images)[1]
        vectors, truths = vectors[readable], torch.from_numpy(self.targets[scored])
        # A table may list an image once for each caption, and it must not be its own neighbour.
        once = np.unique(image_ids[scored], return_index=True)[1].tolist()
        scores = neighbour_scores(vectors[once], truths[once])
        scores |= {"images": int(scored.sum()), "skipped_images": self.skips.count}
        if not model.reads_text:
            return Outcome(scores)
        likeness, rows = vectors @ class_vectors(model, self.names, self.templates).T, np.flatnonzero(scored)
        queries, sections = None, []
        if detail.queries:
            ranks = label_ranks(likeness, truths).numpy()
            queries = Queries.one_a_row(label_tally(likeness, truths), scored, lambda: image_ids, ranks)
        if detail.mistakes:
            sections = label_mistakes(likeness, truths, self.names, lambda query: Item("", self.images[rows[query]]))
        return Outcome(classification_scores(likeness, truths, self.names) | scores, queries, sections)


def label_mistakes(
    scores: Tensor, truths: Tensor, names: Sequence[str], query_item: Callable[[int], Item]
) -> list[Section]:
    """`scores` [Q, classes]; a truth of -1 is an answer that the model lacks."""
    ranks, misses = label_ranks(scores, truths).numpy(), []
    margins = (scores.amax(1) - scores.gather(1, truths.clamp(min=0)[:, None])[:, 0]).numpy()
    for query in worst_first(ranks, margins):
        row, truth = scores[query], int(truths[query])
        right = Item(names[truth], score=float(row[truth])) if truth >= 0 else Item("(one that training never saw)")
        ahead = [at for at in row.argsort(descending=True, stable=True).tolist() if at != truth]
        found = [Item(names[at], score=float(row[at])) for at in ahead[: int(min(FOUND_SHOWN, ranks[query] - 1))]]
        misses.append(Miss(query, query_item(query), [right], found))
    known = truths.where(truths >= 0, len(names)).numpy()
    guesses = scores.argmax(1).masked_fill(scores.isnan().any(1), len(names)).numpy()
    confusion = confusion_of(known, guesses, names, "images", nothing=("(never seen)", "(no answer)"))
    return [confusion, Misses("Worst mistakes", misses)]
