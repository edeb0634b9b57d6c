"""The finished models that are in memory."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import queuepretrain as qp
from queuepretrain.config.data import ReadConfig
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.store import read_images

if TYPE_CHECKING:
    from queuepretrain.inference.embedder import Embedder

MODELS_KEPT = 3


@dataclass
class _Loaded:
    model: "qp.LoadedModel"  # quoted, since a dataclass looks its types up, and these would import torch
    index: "qp.SearchIndex | None" = None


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
