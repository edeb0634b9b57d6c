"""Recall on captioned images, and a CoCa's caption scores."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from queuepretrain.config.data import Data, ReadConfig
from queuepretrain.data.pairs import Pairs, renumbered
from queuepretrain.data.skips import Skips
from queuepretrain.data.sources.captions import captioned_columns, pairs_of
from queuepretrain.inference.embedder import Embedder, encode_readable
from queuepretrain.inference.evaluation.exam import (
    EVERYTHING,
    FOUND_SHOWN,
    Detail,
    Groups,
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
from queuepretrain.metrics.bootstrap import linked_clusters
from queuepretrain.metrics.captions import caption_scores
from queuepretrain.metrics.retrieval import first_right_ranks, scores_of_ranks
from queuepretrain.metrics.tallies import recall_tally


class RetrievalExam:
    def __init__(self, pairs: Pairs, skips: Skips, groups: Groups | None = None, beams: int | None = None) -> None:
        self.pairs, self.skips, self.groups = pairs, skips, groups
        self.generation = {"beams": beams} if beams else {}

    @classmethod
    def read(cls, data: Data, config: ReadConfig, by: str | None, beams: int | None) -> Self:
        skips = Skips(config.max_skipped)
        source = source_to_score(data, config, skips, captioned_columns(config), by)
        pairs, groups = pairs_of(source), read_groups(source, by)
        gallery = f"the gallery has {len(pairs.images)} images and {len(pairs.texts)} captions"
        skips.report(f"{len(pairs)} pairs", gallery)
        return cls(pairs, skips, groups, beams)

    @classmethod
    def of_pairs(cls, pairs: Pairs) -> Self:
        """Of a set that has been read already, such as a run's held-out slice."""
        return cls(pairs, Skips(quiet=True, total=len(pairs.images)))

    def score(self, model: LoadedModel, detail: Detail = EVERYTHING) -> Outcome:
        assert isinstance(model, Embedder)
        pairs = self.pairs
        images, readable = encode_readable(model, pairs.images, self.skips)
        scored = readable.numpy()[pairs.rows[:, 0]]
        if not scored.all():
            images, pairs = images[renumbered(pairs.rows[scored, 0])[0]], pairs.select(scored)
        texts = model.encode_texts(pairs.texts)
        image_ranks, text_ranks = first_right_ranks(images, texts, torch.from_numpy(pairs.rows))
        scores = scores_of_ranks(image_ranks, text_ranks)
        if model.writes_captions:
            scores |= self._caption_scores(model, pairs)

        tally = recall_tally(image_ranks.numpy(), text_ranks.numpy())
        of_row = pairs.rows + np.array([0, len(images)])  # the texts are numbered after the images
        ranks = torch.cat([image_ranks, text_ranks]).numpy()
        queries = Queries(tally, scored, of_row, partial(linked_clusters, of_row, len(ranks)), ranks)
        sections = _worst_queries(pairs, images, texts, ranks) if detail.mistakes else []
        return Outcome(scores | tally.size() | {"skipped_images": self.skips.count}, queries, sections)

    def _caption_scores(self, model: Embedder, pairs: Pairs) -> dict[str, float]:
        references = defaultdict(list)
        for image, text in pairs.rows.tolist():
            references[pairs.images[image]].append(pairs.texts[text])
        return caption_scores(model.caption(list(references), **self.generation), list(references.values()))


class _Side(NamedTuple):
    """The images or the texts."""

    vectors: Tensor
    of_row: np.ndarray
    first_query: int
    item: Callable[[int], Item]


def _worst_queries(pairs: Pairs, images: Tensor, texts: Tensor, ranks: np.ndarray) -> list[Section]:
    image_of, text_of = pairs.rows.T
    first_caption = text_of[np.unique(image_of, return_index=True)[1]]
    image_side = _Side(images, image_of, 0, lambda at: Item(pairs.texts[first_caption[at]], pairs.images[at]))
    text_side = _Side(texts, text_of, len(images), lambda at: Item(pairs.texts[at]))
    uncaptioned = image_side._replace(item=lambda at: Item("", pairs.images[at]))
    return [
        Misses("Worst text queries", _misses(text_side, image_side, ranks)),
        Misses("Worst image queries", _misses(uncaptioned, text_side, ranks)),
    ]


def _misses(asking: _Side, answering: _Side, all_ranks: np.ndarray) -> list[Miss]:
    ranks, misses = all_ranks[asking.first_query :][: len(asking.vectors)], []
    for query in worst_first(ranks):
        scores = (answering.vectors @ asking.vectors[query]).numpy()
        rights = answering.of_row[asking.of_row == query]
        order = np.argsort(-scores, kind="stable")
        is_right = np.isin(order, rights)
        shown = [order[is_right][0], *order[~is_right][: int(min(FOUND_SHOWN, ranks[query] - 1))]]
        right, *found = (answering.item(at)._replace(score=float(scores[at])) for at in shown)
        misses.append(Miss(asking.first_query + query, asking.item(query), [right], found))
    return misses
