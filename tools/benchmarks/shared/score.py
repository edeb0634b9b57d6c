"""Score any toolkit's vectors with this project's metric. It runs as a process, on TABLE and NPZ."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from queuepretrain.data.pairs import Pairs
from queuepretrain.metrics.retrieval import retrieval_scores
from tools.benchmarks.shared.tracks import read_pairs

if __name__ == "__main__":
    rows, saved = Pairs.of(*zip(*read_pairs(Path(sys.argv[1])), strict=True)).rows, np.load(sys.argv[2])
    first_rows = (np.unique(ids, return_index=True)[1] for ids in rows.T)
    sides = (torch.from_numpy(saved[side][first]) for side, first in zip(("image", "text"), first_rows, strict=True))
    print(json.dumps(retrieval_scores(*map(torch.nn.functional.normalize, sides), torch.from_numpy(rows))))
