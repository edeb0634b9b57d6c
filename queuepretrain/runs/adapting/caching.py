"""What of a run's features goes on disk, within the cache's budget."""

import logging
from collections.abc import Sequence

from queuepretrain.config.pretraining import CacheConfig
from queuepretrain.runs.adapting.features import TowerFeatures
from queuepretrain.training.frozen.cache import OVERHEAD, FeatureFile, cache_room, make_room

log = logging.getLogger(__name__)


def open_cache(sides: Sequence[TowerFeatures], with_states: Sequence[TowerFeatures], config: CacheConfig) -> None:
    """Give each side its file of outputs if they fit, and then each of `with_states` its file of states."""
    folder, _, budget = cache_room(config)
    left = budget - sum(OVERHEAD * 4 * side.tower.width * len(side.items) for side in sides)
    if left < 0:
        log.warning("the features do not fit cache.gb=%g or the disk, so none are cached", config.gb)
        return
    files: list[tuple[FeatureFile, TowerFeatures, float]] = []  # with the bytes of one item
    for side in with_states:
        each = OVERHEAD * 2 * side.mean_tokens() * side.reader.hidden_width
        if each * len(side.items) <= left:
            left -= each * len(side.items)
            files.append((side.open_states(folder), side, each))
        else:
            message = "the %s' states need %.1f GB, past cache.gb or the disk: each step will run the whole tower"
            log.warning(message, side.reader.name, each * len(side.items) / 2**30)
    files += [(side.open_outputs(folder), side, OVERHEAD * 4 * side.tower.width) for side in sides]
    added = sum(each * (~file.has(side.keys)).sum() for file, side, each in files)
    make_room([file for file, _, _ in files], int(added), budget)
