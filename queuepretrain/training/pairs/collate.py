"""Batches for PretrainModule from a DataLoader of one's own."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.batching.pairs import Batch
from queuepretrain.data.clips import load_frames
from queuepretrain.data.images import as_image
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.training.pairs.encoders import tokenizer_of


class PairCollator:
    """A `collate_fn` for samples of (image, caption). Equal pictures, and equal captions, get one id."""

    def __init__(self, config: PretrainConfig, encoder: DualEncoder) -> None:
        self.tokenizer = tokenizer_of(config, encoder.text.max_tokens)
        self.image, self.frames = encoder.image.description, config.image.frames or 1
        self.chunk_size = config.train.chunk_size

    def __call__(self, samples: Sequence[tuple[object, str]]) -> Batch:
        images = [as_image(image, "an image") for image, _ in samples]
        pixels = [load_frames(image, self.image.size, self.frames, self.image.preprocessing) for image in images]
        texts, size = [text for _, text in samples], self.chunk_size or len(samples)
        ids = [(_id(image.tobytes()), _id(text.encode())) for image, text in zip(pixels, texts, strict=True)]
        return {
            "pixels": torch.from_numpy(np.stack(pixels)),
            "texts": [self.tokenizer(texts[start : start + size]) for start in range(0, len(texts), size)],
            "ids": torch.tensor(ids),
        }


def _id(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
