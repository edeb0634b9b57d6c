"""Image-text pretraining with two feature queues. Names load on first use, so that importing this is instant."""

import lazy_loader

from queuepretrain.process import rarely_collecting

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with rarely_collecting():
        found = _load(name)
    if found.__module__.startswith(f"{__name__}.commands."):  # a verb, which imports most of what it needs as it runs
        found = rarely_collecting()(found)
        found.__module__ = __name__  # where pickle will look for it
    globals()[name] = found
    return found
