"""The bar that shows a run's steps, whether it trains here or on a server."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_PLAIN_LINES = 10


def step_bar(quiet: bool = False) -> Progress:
    """Drawn only when asked, and disabled off a terminal, where the caller prints plain lines."""
    console = Console(stderr=True, highlight=False, quiet=quiet)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    return Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal)
