"""Finished models, answering many clients in shared batches."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import queuepretrain as qp
from queuepretrain.config.data import ReadConfig
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.store import read_images

if TYPE_CHECKING:
    from queuepretrain.inference.embedder import Embedder

MODELS_KEPT = 3
MAX_CALLS_A_BATCH = 64
SECONDS_FOR_NEXT_CALL = 0.01

Work = Callable[[list[Any]], Sequence[Any]]  # one result for each item


class _Call(NamedTuple):
    kind: Hashable
    work: Work
    items: list[Any]
    future: Future


class Batcher:
    """One thread runs the models. Calls of one kind that arrive while it is busy become its next batch."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    async def __call__(self, kind: Hashable, work: Work, items: list[Any]) -> Sequence[Any]:
        self._calls.put(call := _Call(kind, work, items, Future()))
        return await asyncio.wrap_future(call.future)

    def _gather(self, expected: int) -> list[_Call]:
        """Clients that were just answered together come back together, and are worth a moment's wait."""
        waiting = [self._calls.get()]
        with suppress(Empty):
            while len(waiting) < MAX_CALLS_A_BATCH:
                waiting.append(self._calls.get(len(waiting) < expected, SECONDS_FOR_NEXT_CALL))
        return waiting

    def _serve(self) -> None:
        waiting: list[_Call] = []
        while True:
            waiting, kinds = self._gather(len(waiting) + self._calls.qsize()), defaultdict(list)
            for call in waiting:
                if call.future.set_running_or_notify_cancel():
                    kinds[call.kind].append(call)
            for calls in kinds.values():
                self._run(calls)

    def _run(self, calls: list[_Call]) -> None:
        try:
            results, start = calls[0].work([item for call in calls for item in call.items]), 0
        except Exception as error:
            if len(calls) == 1:
                calls[0].future.set_exception(error)
            else:  # one client's broken image must not fail the others
                for call in calls:
                    self._run([call])
            return
        for call in calls:
            call.future.set_result(results[start : start + len(call.items)])
            start += len(call.items)


@dataclass
class _Loaded:
    model: qp.LoadedModel
    index: qp.SearchIndex | None = None


class Models:
    """The few that were used last, and the search indexes of their jobs' own images."""

    def __init__(self, jobs: Jobs, device: str) -> None:
        self.jobs, self.device = jobs, device
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._loading, self._indexing = threading.Lock(), threading.Lock()

    def _entry(self, job_id: str) -> _Loaded:
        with self._loading:
            if job_id not in self._loaded:
                self._loaded[job_id] = _Loaded(qp.load(self.jobs.run_of(job_id, finished=True), self.device))
            self._loaded.move_to_end(job_id)
            while len(self._loaded) > MODELS_KEPT:
                self._loaded.popitem(last=False)
            return self._loaded[job_id]

    def model(self, job_id: str) -> qp.LoadedModel:
        return self._entry(job_id).model

    def embedder(self, job_id: str) -> Embedder:
        from queuepretrain.inference.embedder import Embedder

        model = self.model(job_id)
        if not isinstance(model, Embedder):
            raise qp.UserError(f"job {job_id} is a {model.task} model: this needs a pretraining job")
        return model

    def index(self, job_id: str) -> qp.SearchIndex:
        from queuepretrain.inference.search.index import ImageList, SearchIndex

        model, entry, folder = self.embedder(job_id), self._entry(job_id), self.jobs.store.folder(job_id)
        if entry.index is None:
            with self._indexing:
                if entry.index is None:  # another call may have built it meanwhile
                    files = ImageList(read_images(folder))
                    entry.index = SearchIndex(model, files, ReadConfig(max_skipped=1), folder / "index")
        return entry.index

    def forget(self, job_id: str) -> None:
        with self._loading:
            self._loaded.pop(job_id, None)
