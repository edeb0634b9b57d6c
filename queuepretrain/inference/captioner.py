"""A loaded CoCa: it embeds as a dual encoder does, and writes captions."""

from functools import cached_property
from typing import Any

import torch

from queuepretrain.config.generation import GenerationConfig
from queuepretrain.config.loader import validate
from queuepretrain.errors import UserError
from queuepretrain.inference.batching import as_list
from queuepretrain.inference.embedder import Embedder
from queuepretrain.inference.loaded import Images
from queuepretrain.models.coca.generation import generate
from queuepretrain.models.coca.model import CoCa
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower

BEAMS_AT_ONCE = 256


class Captioner(Embedder):
    @cached_property
    def network(self) -> CoCa:
        return self.folder.restore(lambda: CoCa.from_description(self.description)).to(self.device)

    @cached_property
    def image_tower(self) -> ImageTower:
        return self.network.image

    @cached_property
    def text_tower(self) -> TextTower:
        return self.network.text

    def caption(self, images: Images, **options: Any) -> list[str]:
        config, images, network = validate(GenerationConfig, options), as_list(images), self.network
        end, prompt = self.tokenizer.frame()[1], self.tokenizer.encode([config.prefix.strip()])[0][:-1]
        if len(prompt) >= self.tokenizer.max_tokens - 1:
            raise UserError(f"the prefix leaves no room in this model's {self.tokenizer.max_tokens} tokens")
        chance, captions = torch.Generator(self.device).manual_seed(config.seed), []
        count = max(1, BEAMS_AT_ONCE // config.beams)
        with self.inference():
            for start in range(0, len(images), count):
                waiting: list[torch.Tensor] = []
                for _, pixels in self.pixel_batches(images[start : start + count]):
                    context = network.image.context(pixels.to(self.device))
                    if waiting and context.shape[1] != waiting[0].shape[1]:  # without poolers, a clip has more tokens
                        captions += generate(network, torch.cat(waiting), prompt, end, config, chance)
                        waiting = []
                    waiting.append(context)
                captions += generate(network, torch.cat(waiting), prompt, end, config, chance)
        return [self.tokenizer.decode(prompt + caption) for caption in captions]
