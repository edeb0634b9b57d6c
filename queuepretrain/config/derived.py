"""Settings that follow from the size of the data."""

import math

from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.config.schema import LoopConfig

DEFAULT_EPOCHS = 5
DEFAULT_FRAMES = 4
MAX_DEFAULT_QUEUE = 16_384


def derive_length(loop: LoopConfig, samples: int) -> None:
    loop.batch_size = min(loop.batch_size, max(1, samples // loop.ranks))
    loop.steps = loop.steps or math.ceil((loop.epochs or DEFAULT_EPOCHS) * samples / loop.total_batch)
    loop.epochs = None
    loop.validate_every = loop.validate_every or min(max(math.ceil(loop.steps / 4), 250), 2000)


def derive_pretraining(
    config: PretrainConfig, samples: int, clips: bool = False, uncaptioned: int = 0
) -> PretrainConfig:
    """`samples` are the pairs and the `uncaptioned` images together."""
    config = config.model_copy(deep=True)
    derive_length(config.train, samples)
    config.image.frames = config.image.frames or (DEFAULT_FRAMES if clips else 1)
    if not config.uses_queue:
        config.queue.size = 0
    elif config.queue.size is None:  # the power of two next below a quarter of the pairs
        config.queue.size = min(2 ** max((samples - uncaptioned).bit_length() - 3, 0), MAX_DEFAULT_QUEUE)
    return config
