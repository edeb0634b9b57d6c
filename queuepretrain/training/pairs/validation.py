"""Recall on the validation set, gathered a batch at a time."""

import itertools

import numpy as np
import torch
from torch import Tensor

from queuepretrain.data.batching.pairs import Batch
from queuepretrain.metrics.retrieval import retrieval_scores
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.towers.tower import Tower
from queuepretrain.training.ranks import from_all_ranks


class FrozenOutputs:
    """Keeps a frozen tower's features of one validation set, so that later validations run only its projection."""

    def __init__(self, megabytes: int) -> None:
        self._pooled: dict[tuple[str, tuple[int, ...]], Tensor] = {}  # by a batch's side and items
        self._bytes_left = megabytes * 2**20

    def vectors(self, tower: Tower, batch: Batch) -> Tensor:
        if not tower.pools_constantly:
            return tower(*batch["inputs"])
        key = batch["side"], tuple(batch["indices"])
        if key in self._pooled:
            return tower.projection(self._pooled[key].to(tower.device))
        pooled = tower.pooled(*batch["inputs"])
        if pooled.nbytes <= self._bytes_left:
            self._pooled[key] = pooled.to("cpu", copy=True)  # a view would keep every token's state
            self._bytes_left -= pooled.nbytes
        return tower.projection(pooled)


class RetrievalTally:
    """Takes a PairDataModule's batches, each of one side or of the rows that join them, and batches of whole pairs."""

    def __init__(self) -> None:
        self.rows: list[np.ndarray] = []
        self.vectors: dict[str, dict[int, np.ndarray]] = {"image": {}, "text": {}}  # by id

    def add(self, encoder: DualEncoder, batch: Batch, frozen: FrozenOutputs) -> None:
        match batch.get("side"):
            case None:
                ids = batch["ids"].cpu().numpy()
                self.rows.append(ids)
                self._keep("image", ids[:, 0].tolist(), encoder.image(batch["pixels"]))
                self._keep("text", ids[:, 1].tolist(), torch.cat([encoder.text(*chunk) for chunk in batch["texts"]]))
            case "rows":
                self.rows.append(batch["rows"])
            case "image" | "text" as side if batch["indices"]:
                self._keep(side, batch["indices"], frozen.vectors(encoder.tower(side), batch))

    def _keep(self, side: str, ids: list[int], vectors: Tensor) -> None:
        self.vectors[side].update(zip(ids, vectors.cpu().numpy(), strict=True))

    def scores(self) -> dict[str, float]:
        """Over all ranks, and over the rows of which both sides were seen. Empty if there is none."""
        tallies = from_all_ranks(self)
        images, texts = ({k: v for one in tallies for k, v in one.vectors[side].items()} for side in ("image", "text"))
        listed = itertools.chain.from_iterable(rows.tolist() for one in tallies for rows in one.rows)
        rows = np.array([row for row in listed if row[0] in images and row[1] in texts])
        if not len(rows):
            return {}
        tables = []
        for column, vectors in enumerate((images, texts)):
            ids, rows[:, column] = np.unique(rows[:, column], return_inverse=True)
            tables.append(torch.from_numpy(np.stack([vectors[one] for one in ids.tolist()])))
        sizes = {"images": float(len(tables[0])), "texts": float(len(tables[1]))}
        return retrieval_scores(tables[0], tables[1], torch.from_numpy(rows)) | sizes
