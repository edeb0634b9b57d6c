"""The nearest of many unit vectors: exactly for a small set, and through FAISS for a large one."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

MAX_EXACT_NUMBERS = 2**25  # scanned in about 10 ms
USES_FAISS = sys.platform == "linux"  # elsewhere its wheels bring a second OpenMP, which can abort beside torch's
VECTORS_TO_TRAIN = 20_000
ROWS_AT_ONCE = 2**16
MIN_SHORTLIST, SHORTLIST_FACTOR = 1000, 10
VECTORS, CODES = "vectors.npy", "codes.faiss"


def write_vectors(folder: Path, vectors: np.ndarray) -> None:
    """A large set also gets codes of 2 bits a number, all of which are scanned.

    An index that visits only nearby clusters would miss more, since text queries lie outside the images' clusters.
    """
    np.save(folder / VECTORS, vectors)
    if USES_FAISS and vectors.size > MAX_EXACT_NUMBERS:
        import faiss

        dim = vectors.shape[1]
        even = dim + dim % 2
        codes = faiss.index_factory(dim, f"RR{even},PQ{even // 2}x4fs", faiss.METRIC_INNER_PRODUCT)
        sample = vectors[:: max(1, len(vectors) // VECTORS_TO_TRAIN)]
        centre = sample.mean(0)  # taking it away moves all of a query's scores alike
        codes.train(sample - centre)
        for start in range(0, len(vectors), ROWS_AT_ONCE):
            codes.add(vectors[start : start + ROWS_AT_ONCE] - centre)
        faiss.write_index(codes, str(folder / CODES))


class NearestVectors:
    def __init__(self, folder: Path) -> None:
        self.vectors = np.load(folder / VECTORS, mmap_mode="r")
        self.codes: Any = None
        if USES_FAISS and (folder / CODES).exists():
            import faiss

            self.codes = faiss.read_index(str(folder / CODES))

    def find(self, query: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their exact cosine similarities, best first."""
        shortlist = max(MIN_SHORTLIST, SHORTLIST_FACTOR * count)
        if self.codes is None or shortlist >= len(self.vectors):
            rows, scores = np.arange(len(self.vectors)), self.vectors @ query
        else:
            rows = np.sort(self.codes.search(query[None], shortlist)[1][0])
            rows = rows[rows >= 0]
            scores = self.vectors[rows] @ query
        best = np.sort(np.argpartition(-scores, count)[:count]) if count < len(rows) else np.arange(len(rows))
        best = best[np.argsort(-scores[best], kind="stable")]
        return rows[best], scores[best]
