"""Calls from many clients, answered in shared batches."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

MAX_CALLS_A_BATCH = 64
SECONDS_FOR_NEXT_CALL = 0.01

Work = Callable[[list[Any]], Sequence[Any]]  # one result for each item
Answer = Sequence[Any] | Exception


class _Call(NamedTuple):
    kind: Hashable
    work: Work
    items: list[Any]
    future: asyncio.Future[Sequence[Any]]


class Batcher:
    """One thread runs the models. Calls of one kind that arrive while it is busy become its next batch.

    Calls gather in the event loop, so the two threads meet twice for each batch, and not for each call.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[_Call] = []
        self._expected = 1
        self._is_busy = False
        self._timer: asyncio.TimerHandle | None = None

    def __call__(self, kind: Hashable, work: Work, items: list[Any]) -> asyncio.Future[Sequence[Any]]:
        call = _Call(kind, work, items, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        self._consider()
        return call.future

    def _consider(self) -> None:
        """Clients that were just answered together come back together, and are worth a moment's wait."""
        if self._is_busy or not self._waiting:
            return
        if self._timer:
            self._timer.cancel()
        if len(self._waiting) >= self._expected:
            self._start()
        else:
            self._timer = asyncio.get_running_loop().call_later(SECONDS_FOR_NEXT_CALL, self._start)

    def _start(self) -> None:
        calls, self._waiting = self._waiting[:MAX_CALLS_A_BATCH], self._waiting[MAX_CALLS_A_BATCH:]
        self._is_busy = True
        done = asyncio.get_running_loop().run_in_executor(self._thread, _answer_all, calls)
        done.add_done_callback(self._finish)

    def _finish(self, done: asyncio.Future[list[tuple[_Call, Answer]]]) -> None:
        answered = done.result()
        for call, answer in answered:
            if call.future.cancelled():
                continue
            if isinstance(answer, Exception):
                call.future.set_exception(answer)
            else:
                call.future.set_result(answer)
        self._is_busy, self._expected = False, min(len(answered) + len(self._waiting), MAX_CALLS_A_BATCH)
        self._consider()


def _answer_all(calls: list[_Call]) -> list[tuple[_Call, Answer]]:
    kinds = defaultdict(list)
    for call in calls:
        kinds[call.kind].append(call)
    return [pair for alike in kinds.values() for pair in zip(alike, _answer(alike), strict=True)]


def _answer(calls: list[_Call]) -> list[Answer]:
    try:
        results, start = calls[0].work([item for call in calls for item in call.items]), 0
    except Exception as error:
        # One client's broken image must not fail the others.
        return [error] if len(calls) == 1 else [answer for call in calls for answer in _answer([call])]
    answers: list[Answer] = []
    for call in calls:
        answers.append(results[start : start + len(call.items)])
        start += len(call.items)
    return answers
