"""The API of finished models. Images come as multipart files."""

import json
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from queuepretrain.config.generation import SAMPLING, GenerationConfig
from queuepretrain.data.annotations.geometry import upright_size
from queuepretrain.data.clips import is_clip
from queuepretrain.data.refs import ImageBytes
from queuepretrain.errors import UserError
from queuepretrain.server.limits import Limits, RefusalError, check_pixels, past_limit
from queuepretrain.server.models.batcher import Batcher
from queuepretrain.server.models.loaded import Models
from queuepretrain.server.pictures import small_jpeg
from queuepretrain.server.routes import replies
from queuepretrain.server.routes.forms import EmbedForm, PictureForm, PredictForm, SearchForm
from queuepretrain.server.routes.shortcut import Embed

THUMBNAIL, SHOWN_SIZE = 240, 1024


class Jpeg(Response):
    media_type = "image/jpeg"


def model_routes(models: Models, limits: Limits) -> tuple[APIRouter, Embed]:
    """And the handler of `embed`, for its shortcut."""
    api, batched = APIRouter(tags=["Models"]), Batcher()

    def check_limits(images: list[ImageBytes], texts: int = 0) -> None:
        if max(len(images), texts) > limits.request_items:
            raise past_limit("the number of items is", "request_items", limits)
        check_pixels(images, limits)

    @api.post("/jobs/{job}/embed", openapi_extra=EmbedForm.body(), response_model=replies.Vectors)
    async def embed(job: str, request: Request) -> Response:
        """Vectors whose dot product says how well a picture and a text match."""
        form, vectors = await EmbedForm.of(request), {}
        check_limits(form.images, len(form.texts))
        if not form.images and not form.texts:
            raise UserError("send `images`, `texts` or both, as form fields")

        def of_images(every: list[ImageBytes]) -> list[list[float]]:
            return models.embedder(job).encode_images(every).tolist()

        def of_texts(every: list[str]) -> list[list[float]]:
            return models.embedder(job).encode_texts(every).tolist()

        if form.images:
            vectors["image"] = await batched((job, "image"), of_images, form.images)
        if form.texts:
            vectors["text"] = await batched((job, "text"), of_texts, form.texts)
        return _json(vectors)

    @api.post("/jobs/{job}/predict", openapi_extra=PredictForm.body(), response_model=list[replies.Answer])
    async def predict(job: str, request: Request) -> Response:
        """For each image: the best of some labels, a caption, a class, boxes, masks or an answer."""
        form = await PredictForm.of(request)
        check_limits(form.images, len(form.labels) * max(1, len(form.templates)))
        options = _options(form.generation)

        def work(every: list[ImageBytes]) -> list[dict[str, Any]]:
            from queuepretrain.inference.answers import answers

            asked = form.labels, form.templates, form.question, form.min_score
            found = answers(models.model(job), every, *asked, **options)
            return [{key: value for key, value in answer.items() if key != "mask"} for answer in found]

        # A sampled caption depends on its place in the batch, so such a call is batched with no other.
        alone = object() if options.keys() & set(SAMPLING) else None
        results = await batched((job, form.model_dump_json(exclude={"images"}), alone), work, form.images)
        return _json([{"image": image.name, **result} for image, result in zip(form.images, results, strict=True)])

    @api.post("/jobs/{job}/search", openapi_extra=SearchForm.body(), response_model=list[replies.Match])
    async def search(job: str, request: Request) -> Response:
        """Among the job's own images, best first. The first call embeds them all."""
        form = await SearchForm.of(request)
        check_limits([form.image] if form.image else [])
        index = await run_in_threadpool(models.index, job)
        (matches,) = await batched(object(), lambda _: [index.search(form.text, form.image, form.top)], [None])
        return _json([match | {"image": models.jobs.messages.without_paths(match["image"])} for match in matches])

    @api.get("/jobs/{job}/images/{row}", response_class=Jpeg)
    def thumbnail(job: str, row: int) -> Response:
        """A small copy of a search result."""
        images = models.index(job).images
        if not 0 <= row < len(images):
            raise RefusalError(404, f"there is no image {row}")
        return Jpeg(small_jpeg(images[row], THUMBNAIL))

    @api.post("/pictures", openapi_extra=PictureForm.body(), response_class=Jpeg)
    async def picture(request: Request) -> Response:
        """A picture as models see it, whatever its format. The header `X-Size` has its own width and height."""
        image = (await PictureForm.of(request)).image
        check_limits([image])
        jpeg = await run_in_threadpool(small_jpeg, image, SHOWN_SIZE)
        return Jpeg(jpeg, headers={} if is_clip(image) else {"X-Size": "{} {}".format(*upright_size(image))})

    return api, embed


def _options(generation: str) -> dict[str, Any]:
    try:
        options = dict(json.loads(generation))
    except ValueError, TypeError, RecursionError:
        raise UserError("`generation` must be a JSON object") from None
    if unknown := options.keys() - GenerationConfig.model_fields.keys():
        raise UserError(f"`generation` has no option {min(map(str, unknown))}")
    return options


def _json(value: Any) -> Response:
    """FastAPI's own encoder visits each number in Python."""
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")
