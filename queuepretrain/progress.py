"""The bar that shows a run's steps, whether it trains here or on a server."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PLAIN_LINES = 10


def step_bar(quiet: bool = False) -> Progress:
    """Drawn only when asked, and disabled off a terminal, where the caller prints plain lines."""
    console = Console(stderr=True, highlight=False, quiet=quiet)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    return Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal)


@contextmanager
def counting(action: str, count: int, out_of: int) -> Iterator[Callable[[int], None]]:
    """Shows a pass over `count` items; the rest of `out_of` are cached. Call what it yields with each batch's size."""
    if not count:
        yield lambda _: None
        return
    log.info("%s: %d%s", action, count, f", with {out_of - count} more from the cache" if out_of > count else "")
    printed_at = time.monotonic()
    with step_bar() as progress:
        bar = progress.add_task(action, total=count)

        def advance(done: int) -> None:
            nonlocal printed_at
            progress.update(bar, advance=done, refresh=True)
            if progress.disable and time.monotonic() - printed_at > SECONDS_BETWEEN_PLAIN_LINES:
                log.info("%s: %d/%d", action, progress.tasks[0].completed, count)
                printed_at = time.monotonic()

        yield advance
