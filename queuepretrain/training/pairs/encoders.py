"""The encoder and the tokenizer that a pretraining run starts from."""

import numpy as np
import torch

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.splits import Splits
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.coca.model import CoCa
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.published.sentence_model import read_sentence_model

TEXTS_AT_ONCE = 2**14


def tokenizer_of(config: PretrainConfig, max_tokens: int) -> Tokenizer:
    if config.init:
        return Tokenizer.from_files(ModelFolder(config.init).tokenizer_files(), max_tokens)
    tokenizer = Tokenizer.from_pretrained(config.text.model, max_tokens)
    return tokenizer.with_normalizers(read_sentence_model(config.text).normalizers())


def starting_encoder(config: PretrainConfig, splits: Splits) -> DualEncoder:
    if config.objective == "coca":
        return CoCa.for_captions(config, _token_counts(config, splits))
    return DualEncoder.from_config(config)


def _token_counts(config: PretrainConfig, splits: Splits) -> torch.Tensor:
    """[V]: how often the captions use each token. Those with a count of 0 are never generated."""
    tokenizer, texts = tokenizer_of(config, config.text.max_tokens), splits.train.texts
    tokenizer.frame()
    size = tokenizer.backend.get_vocab_size()
    may_use_any = config.caption.vocabulary == "all" or splits.stream is not None  # a stream is not read ahead
    counts = np.full(size, 1 if may_use_any else 0)
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        encoded = tokenizer.encode(texts[start : start + TEXTS_AT_ONCE])
        counts += np.bincount(np.concatenate([ids[1:] for ids in encoded]), minlength=size)
    return torch.from_numpy(counts)
