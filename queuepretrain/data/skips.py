"""The record of a reading: the layouts found, what was left out and why, and the limit on unreadable images."""

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from queuepretrain.errors import UserError

log = logging.getLogger(__name__)

NAMED_AT_MOST = 10

Problem = str | tuple[str, int]  # what went wrong, and the images lost to it if not one


@dataclass
class Skips:
    max_share: float = 1.0
    total: int = 0  # images in the set, the lost ones included
    quiet: bool = False
    empty_rows: int = 0
    lost: dict[str, int] = field(default_factory=dict)  # what went wrong -> images lost to it
    layouts: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # on purpose, so the limit does not apply
    notes: list[str] = field(default_factory=list)

    def found(self, layout: str) -> None:
        if layout not in self.layouts:
            self.layouts.append(layout)

    def leave_out(self, what: str, count: int = 1) -> None:
        """`what` is a plural with its reason, such as "images with no label file"."""
        if count:
            self.left_out[what] += count

    def note(self, remark: str) -> None:
        if remark not in self.notes:
            self.notes.append(remark)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """What a reading records is taken back if it fails, so that another can be tried."""
        before = copy.deepcopy(vars(self))
        try:
            yield
        except UserError:
            vars(self).update(before)
            raise

    def omissions(self) -> dict[str, int]:
        counts = {"unreadable images": self.count, "rows with an empty caption or image": self.empty_rows}
        return {what: count for what, count in (counts | self.left_out).items() if count}

    def remarks(self) -> list[str]:
        return [f"left out {count} {what}" for what, count in self.omissions().items()] + self.notes

    def report(self, *facts: str) -> None:
        """Say what was read."""
        log.info("read %s: %s", " and ".join(self.layouts) or "the data", "; ".join(facts))
        for remark in self.remarks():
            log.warning("%s", remark)

    @property
    def count(self) -> int:
        return sum(self.lost.values())

    def add(self, problem: str, images: int = 1) -> None:
        if problem in self.lost:
            return
        self.lost[problem] = images
        if self.quiet:
            return
        if len(self.lost) <= NAMED_AT_MOST:
            log.warning("skipped %s", problem)
        elif len(self.lost) == NAMED_AT_MOST + 1:
            log.warning("further skips are only counted; `queuepretrain data check` lists them")

    def add_all(self, problems: Sequence[Problem]) -> None:
        """And stop if they pass the limit."""
        for problem in problems:
            self.add(*((problem, 1) if isinstance(problem, str) else problem))
        if problems:
            self.enforce_limit()

    def enforce_limit(self) -> None:
        if self.count > max(self.max_share * self.total, 1 if self.max_share else 0):
            raise UserError(
                f"{self.count} of {self.total} images are unreadable, more than data.max_skipped={self.max_share}. "
                f"The first: {next(iter(self.lost))}"
            )
