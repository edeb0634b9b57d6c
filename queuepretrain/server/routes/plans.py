"""The API for choosing what to train."""

from typing import Any

from fastapi import APIRouter

from queuepretrain import __version__
from queuepretrain.server.estimates.seconds import Estimator
from queuepretrain.server.jobs import Jobs
from queuepretrain.server.offers import TEACHER, is_pretrained, offered_models, offers_for
from queuepretrain.server.plans import JobRequest
from queuepretrain.server.routes import replies


def plan_routes(jobs: Jobs) -> APIRouter:
    api, estimator, presets = APIRouter(tags=["Plans"]), Estimator(jobs), jobs.presets
    name_of = {offer.model: offer.name for offer in offered_models(presets)}

    def names(key: str, fine_tunes: bool) -> list[str]:
        return list(dict.fromkeys(offer.name for offer in offers_for(key, fine_tunes, presets)))

    @api.get("/server", response_model=replies.Server)
    def server() -> Any:
        """The presets and models on offer, and the limits."""
        about = [
            replies.Preset(
                name=name,
                objective=settings.get("objective") or "contrastive",
                init=name_of.get(settings.get("init", "")),
                teacher=name_of.get(settings.get(TEACHER, "")),
                image_model=name_of.get(settings.get("image.model", "")),
                pretrained=is_pretrained(settings),
            )
            for name, settings in presets.items()
        ]
        models = {"init": names("init", False), "encoders": names("init", True), "teachers": names(TEACHER, False)}
        offers = {"presets": list(presets), "about_presets": about, "models": models}
        return {"version": __version__, **offers, "limits": jobs.limits}

    @api.post("/plans", response_model=replies.Plan)
    def check_plan(request: JobRequest) -> Any:
        """Check a request's settings, before its files are sent."""
        return jobs.plan(request)

    @api.post("/estimates", response_model=replies.Estimate)
    def estimate(request: JobRequest) -> Any:
        """How long the job would train for. Its upload must have been read."""
        return estimator.estimate(jobs.plan(request), jobs.uploads.last_reading(request.upload))

    return api
