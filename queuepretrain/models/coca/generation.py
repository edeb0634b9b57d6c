"""Batched caption generation with a key-value cache: greedy, beam, top-k and top-p."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from queuepretrain.config.generation import GenerationConfig
from queuepretrain.models.coca.model import CoCa
from queuepretrain.models.fast.attention import attend

BLOCK = 128


class CachedDecoder:
    """Takes one token a step for each beam of each image. It is also the layers' `Layout`."""

    def __init__(self, model: CoCa, context: Tensor) -> None:
        self.model, self.image, self.position = model, model.decoder.read(context), 0
        self.cache: dict[Any, tuple[Tensor, Tensor]] = {}  # by layer: [rows, tokens so far, heads, head width]

    def __call__(self, tokens: Tensor) -> Tensor:
        """[images * beams] tokens in; the logits of the next ones out."""
        text = self.model.text
        hidden = text.blocks(text.embed(text.words(tokens), torch.full_like(tokens, self.position)), self)
        self.position += 1
        return self.model.head(self.model.decoder(text, hidden, self, self.image)).float()

    def keep(self, rows: Tensor, images: Tensor | None) -> None:
        """Go on from these rows, which belong to these images."""
        self.cache = {layer: (key[rows], value[rows]) for layer, (key, value) in self.cache.items()}
        if images is not None:
            self.image = [(key[images], value[images]) for key, value in self.image]

    def self_attention(self, attention: Any, qkv: Tensor) -> Tensor:
        query, key, value = qkv.view(len(qkv), 1, 3, attention.num_attention_heads, -1).unbind(2)
        if attention in self.cache:
            key, value = (torch.cat(parts, 1) for parts in zip(self.cache[attention], (key, value), strict=True))
        self.cache[attention] = key, value
        return attend(query, key, value)[:, 0]

    def by_item(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (len(self.image[0][0]), -1))  # an image's beams share its keys

    def flat(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(0, 1)


def generate(
    model: CoCa, context: Tensor, prompt: Sequence[int], end: int, config: GenerationConfig, chance: torch.Generator
) -> list[list[int]]:
    """For each image's context, the tokens that follow `prompt`, without `end`. Finished images leave the batch.

    Beams are ranked by their mean log-probability. Greedy search and sampling are the case of one beam.
    """
    device, decoder, count = context.device, CachedDecoder(model, context), len(context)
    for token in prompt:
        logits = decoder(torch.full((count,), token, device=device))
    if len(prompt) == 1:  # a caption is never empty
        logits[:, model.head.tokens == end] = -torch.inf
    images = torch.arange(count, device=device)
    scores, best_scores = logits.new_zeros(count, 1), logits.new_full((count,), -torch.inf)
    written = images.new_empty(count, 1, 0)  # [images, beams, length]
    best: list[list[int]] = [[] for _ in range(count)]
    limit = min(config.max_tokens, model.text.max_tokens - len(prompt))
    for length in range(1, limit + 1):
        scores, parents, classes = _extend(scores, logits, config, chance)
        tokens = model.head.tokens[classes]
        written = torch.cat([written.take_along_dim(parents[..., None], 1), tokens[..., None]], 2)
        ended = (tokens == end) | (length == limit)
        score, beam = (scores / length).masked_fill(~ended, -torch.inf).max(1)
        better = (score > best_scores).nonzero()[:, 0]
        for image, caption in zip(images[better].tolist(), written[better, beam[better]].tolist(), strict=True):
            best[image] = caption[:-1] if caption[-1] == end else caption
        best_scores, scores = torch.maximum(best_scores, score), scores.masked_fill(ended, -torch.inf)
        going = (scores.amax(1) / length > best_scores).nonzero()[:, 0]
        if not len(going):
            break
        fewer = len(going) < len(images)
        if fewer or config.beams > 1:
            rows = parents + torch.arange(len(images), device=device)[:, None] * (len(logits) // len(images))
            decoder.keep(rows[going].flatten(), going if fewer else None)
        images, scores, best_scores, written, tokens = (
            x[going] for x in (images, scores, best_scores, written, tokens)
        )
        logits = decoder(tokens.flatten())
    return best


def _extend(scores: Tensor, logits: Tensor, config: GenerationConfig, chance: torch.Generator) -> tuple[Tensor, ...]:
    """The next beams' scores, parent beams and token classes, each [images, beams]."""
    if config.beams > 1:
        each = min(config.beams, logits.shape[1])
        best, classes = _top(logits.log_softmax(1), each)
        scores, places = (scores[..., None] + best.unflatten(0, scores.shape)).flatten(1).topk(each)
        return scores, places // each, classes.view(len(scores), -1).gather(1, places)
    classes = _sample(logits, config, chance) if config.samples else _top(logits, 1)[1]
    return scores, torch.zeros_like(classes), classes


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along wide rows, which is slow, by first finding the blocks that hold the largest values, which is not."""
    blocks = values.shape[1] // BLOCK
    if blocks <= 2 * count:
        return values.topk(count)
    starts = values[:, : blocks * BLOCK].unflatten(1, (blocks, BLOCK)).amax(2).topk(count).indices * BLOCK
    steps = torch.arange(BLOCK, device=values.device)
    rest = (blocks * BLOCK + steps[: values.shape[1] % BLOCK]).expand(len(values), -1)
    candidates = torch.cat([(starts[..., None] + steps).flatten(1), rest], 1)
    best, places = values.gather(1, candidates).topk(count)
    return best, candidates.gather(1, places)


def _sample(logits: Tensor, config: GenerationConfig, chance: torch.Generator) -> Tensor:
    logits, classes = _top(logits, min(config.top_k or logits.shape[1], logits.shape[1]))
    chances = (logits / (config.temperature or 1)).softmax(1)
    if config.top_p:
        chances = chances.masked_fill(chances.cumsum(1) - chances >= config.top_p, 0)
    return classes.gather(1, torch.multinomial(chances, 1, generator=chance))
