"""A job's arithmetic as seconds, at the speed of the most similar job so far, or else of a timing of the machine."""

import json
import math
import threading
from contextlib import suppress
from typing import Any

from queuepretrain.config.loader import Settings
from queuepretrain.errors import UserError
from queuepretrain.server.estimates.work import Work, work_of
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.offers import STARTS, TEACHER
from queuepretrain.server.plans import job_named, settings_of
from queuepretrain.server.runner import Worker

SECONDS_TO_START = 10
SECONDS_BESIDE_A_STEP = 0.02  # Python, the optimiser and the batch, which is all that a very small model takes
OPERATIONS_BESIDE_A_STEP = 2e9  # the same, on a usual CPU
JOBS_COMPARED = 20
SIMILAR = math.log(10)  # between two steps' operations


class Estimator:
    def __init__(self, jobs: Jobs) -> None:
        self.jobs, self._paces, self._timing = jobs, dict[str, float](), threading.Lock()

    def estimate(self, plan: dict[str, Any], reading: dict[str, Any]) -> dict[str, Any]:
        settings = self._located(plan)
        kinds = [settings.get("task") or ("clicks" if plan["objective"] == "clicks" else "pairs")]
        kinds = ["images", *kinds] if settings.get(TEACHER) else kinds
        facts = next((facts for kind in kinds for facts in reading["kinds"] if facts["kind"] == kind), None)
        if facts is None:
            raise UserError(reading["refusals"].get(kinds[0], "these files do not fit that plan"))
        work, accelerator = work_of(settings, facts), settings.get("train.accelerator") or "auto"
        seconds_a_step, basis = self._seconds_a_step(work, accelerator)
        seconds = None
        if seconds_a_step:
            once = seconds_a_step * work.once / (work.a_step + OPERATIONS_BESIDE_A_STEP)
            seconds = SECONDS_TO_START + once + work.steps * seconds_a_step
        return {"steps": work.steps, "seconds": seconds, "basis": basis, "downloads": work.downloads}

    def _located(self, plan: dict[str, Any]) -> Settings:
        """With the jobs that it names by their folders, since this does not run in the job's own."""
        settings = settings_of(plan)
        named = {key: job_named(settings.get(key)) for key in STARTS}
        return settings | {key: str(self.jobs.store.folder(job) / "run") for key, job in named.items() if job}

    def _seconds_a_step(self, work: Work, accelerator: str) -> tuple[float | None, str | None]:
        size = work.a_step + OPERATIONS_BESIDE_A_STEP
        ratios = [(size / (a_step + OPERATIONS_BESIDE_A_STEP), took) for a_step, took in self._timed(accelerator)]
        nearest = min(ratios, key=lambda timed: abs(math.log(timed[0])), default=None)
        pace = None if nearest and abs(math.log(nearest[0])) < SIMILAR else self._pace(accelerator)
        if pace:
            return SECONDS_BESIDE_A_STEP + work.a_step / pace, "machine"
        return (nearest[0] * nearest[1], "job") if nearest else (None, None)

    def _timed(self, accelerator: str) -> list[tuple[float, float]]:
        """The operations and the seconds of a step, for the newest jobs that have taken some."""
        timed = []
        for job in [job for job in self.jobs.describe_all() if job["seconds_a_step"]][:JOBS_COMPARED]:
            with suppress(UserError, FileNotFoundError):
                settings = self._located(self.jobs.plan_of(job["id"]))
                if (settings.get("train.accelerator") or "auto") == accelerator:
                    facts = json.loads((self.jobs.store.folder(job["id"]) / "data.json").read_bytes())
                    timed.append((work_of(settings, facts).a_step, job["seconds_a_step"]))
        return timed

    def _pace(self, accelerator: str) -> float | None:
        """Never timed beside a job, which would spoil the timing and could run out of GPU memory."""
        with self._timing:
            if accelerator not in self._paces and not self.jobs.store.jobs("queued", "running"):
                self._paces[accelerator] = Worker(self.jobs.store.root, "pace", accelerator).result()["pace"]
        return self._paces.get(accelerator)
