"""Recall on the validation set, gathered a batch at a time."""

import itertools

import numpy as np
import torch

from queuepretrain.data.batching.pairs import Batch
from queuepretrain.metrics.retrieval import retrieval_scores
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.training.ranks import from_all_ranks


class RetrievalTally:
    """Takes a PairDataModule's batches, each of one side or of the rows that join them, and batches of whole pairs."""

    def __init__(self) -> None:
        self.rows: list[np.ndarray] = []
        self.vectors: dict[str, dict[int, np.ndarray]] = {"image": {}, "text": {}}  # by id

    def add(self, encoder: DualEncoder, batch: Batch) -> None:
        match batch.get("side"):
            case None:
                ids = batch["ids"].cpu().numpy()
                self.rows.append(ids)
                self._keep("image", ids[:, 0].tolist(), encoder.image(batch["pixels"]))
                self._keep("text", ids[:, 1].tolist(), torch.cat([encoder.text(*chunk) for chunk in batch["texts"]]))
            case "rows":
                self.rows.append(batch["rows"])
            case "image" | "text" as side if batch["indices"]:
                self._keep(side, batch["indices"], encoder.tower(side)(*batch["inputs"]))

    def _keep(self, side: str, ids: list[int], vectors: torch.Tensor) -> None:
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
