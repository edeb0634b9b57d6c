"""Runs the queued jobs one at a time, each in a process of its own."""

import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from subprocess import PIPE
from typing import Any

from queuepretrain.client.connection import TOKEN_VARIABLE
from queuepretrain.server.limits import RefusalError
from queuepretrain.server.messages import Messages
from queuepretrain.server.store import FEATURES, JobStore

log = logging.getLogger(__name__)

SECONDS_TO_STOP = 60


class Worker:
    """`server.worker` in a folder. It stops when its standard input closes, and so never outlives the server."""

    def __init__(self, folder: Path, *arguments: str) -> None:
        environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        self._is_stopped = False
        with (folder / "log.txt").open("ab") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "queuepretrain.server.worker", *arguments],
                stdin=PIPE,
                stdout=PIPE,
                stderr=log_file,
                cwd=folder,
                env=environment | {"PYTHONIOENCODING": "utf-8"},
                # Ctrl-C in the server's terminal is for the server alone. The second is Windows' way to say so.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def result(self) -> dict[str, Any]:
        assert self.process.stdout
        with self.process:
            printed = self.process.stdout.read()
            code = self.process.wait()
        if code and self._is_stopped:
            raise RefusalError(409, "it was stopped by a later call")
        if code:
            how = "was killed, perhaps for lack of memory" if code == -9 else f"crashed with exit code {code}"
            raise RefusalError(500, f"the job's process {how}")
        result = json.loads(printed.splitlines()[-1])
        if "error" in result:
            raise RefusalError(result["status"], result["error"])
        return result

    def stop(self) -> None:
        """It writes a checkpoint first, if it can in time."""
        assert self.process.stdin
        self._is_stopped = True
        self.process.stdin.close()
        try:
            self.process.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Runner:
    def __init__(self, store: JobStore, messages: Messages) -> None:
        self.store, self.messages = store, messages
        self._news, self._turn = threading.Event(), threading.Lock()
        self._current: tuple[str, Worker] | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._work, daemon=True)

    def start(self) -> None:
        for job in self.store.jobs("running"):  # when the last server died
            self.store.move(job["id"], ("running",), "queued")
        self._thread.start()

    def wake(self) -> None:
        self._news.set()

    def cancel(self, job_id: str) -> None:
        """Returns once its process has ended."""
        with self._turn:
            self.store.move(job_id, ("queued", "running"), "cancelled")
            current = self._current
        if current and current[0] == job_id:
            current[1].stop()

    def close(self) -> None:
        """The running job stays `running`, for the next server to resume."""
        with self._turn:
            self._closing, current = True, self._current
        self.wake()
        if current:
            current[1].stop()
        self._thread.join()

    def _work(self) -> None:
        while not self._closing:
            self._news.clear()
            try:
                if not self._run_next():
                    self._news.wait()
            except Exception:  # such as a full disk, which must not end the queue for good
                log.exception("cannot run the next job")
                self._news.wait(10)

    def _run_next(self) -> bool:
        with self._turn:
            waiting = self.store.jobs("queued")
            if self._closing or not waiting:
                return False
            job_id = waiting[0]["id"]
            worker = Worker(self.store.folder(job_id), "train")
            self._current = job_id, worker
            self.store.move(job_id, ("queued",), "running")
        try:
            worker.result()
            shutil.rmtree(self.store.folder(job_id) / FEATURES, ignore_errors=True)
            self.store.move(job_id, ("running",), "finished")
        except RefusalError as error:
            if not self._closing:
                self.store.move(job_id, ("running",), "failed", self.messages.for_client(str(error)))
        return True
