"""What of a run's features goes on disk, within the cache's budget."""

import logging
import shutil
from collections.abc import Sequence

from queuepretrain.config.pretraining import AdaptConfig
from queuepretrain.files import user_cache
from queuepretrain.runs.adapting.features import TowerFeatures
from queuepretrain.training.feature_cache import SUFFIX, FeatureFile, make_room

log = logging.getLogger(__name__)

OVERHEAD = 1.15  # of SQLite's pages and index
SHARE_OF_FREE_DISK = 0.8


def open_cache(sides: Sequence[TowerFeatures], with_states: Sequence[TowerFeatures], config: AdaptConfig) -> None:
    """Give each side its file of outputs if they fit, and then each of `with_states` its file of states."""
    folder = config.cache or user_cache("features")
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    used = sum(path.stat().st_size for path in folder.glob(f"*{SUFFIX}"))
    budget = int(min(config.cache_gb * 2**30, used + SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free))
    left = budget - sum(OVERHEAD * 4 * side.tower.width * len(side.items) for side in sides)
    if left < 0:
        log.warning("the features do not fit adapt.cache_gb=%g or the disk, so none are cached", config.cache_gb)
        return
    files: list[tuple[FeatureFile, TowerFeatures, float]] = []  # with the bytes of one item
    for side in with_states:
        tokens, width = side.state_shape()
        each = OVERHEAD * 2 * tokens * width
        if each * len(side.items) <= left:
            left -= each * len(side.items)
            files.append((side.open_states(folder, width), side, each))
        else:
            message = "the %s' states need %.1f GB, past adapt.cache_gb or the disk: each step will run the whole tower"
            log.warning(message, side.reader.name, each * len(side.items) / 2**30)
    files += [(side.open_outputs(folder), side, OVERHEAD * 4 * side.tower.width) for side in sides]
    added = sum(each * (~file.has(side.keys)).sum() for file, side, each in files)
    make_room([file for file, _, _ in files], int(added), budget)
