"""The API of finished models. Images come as multipart files."""

import io
import json
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, Response, UploadFile
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from queuepretrain.config.finetuning import DEFAULT_MIN_SCORE
from queuepretrain.config.generation import SAMPLING, GenerationConfig
from queuepretrain.data.clips import preview
from queuepretrain.data.refs import ImageBytes
from queuepretrain.errors import UserError
from queuepretrain.server.limits import Limits, RefusalError, check_pixels, past_limit
from queuepretrain.server.serving import Batcher, Models

THUMBNAIL = 160
Images = Annotated[list[UploadFile], File()]
Texts = Annotated[list[str], Form()]


def model_routes(models: Models, limits: Limits) -> APIRouter:
    api, batched = APIRouter(tags=["models"], prefix="/jobs/{job}"), Batcher()

    async def received(files: list[UploadFile], *texts: list[str]) -> list[ImageBytes]:
        if max([len(files), *map(len, texts)]) > limits.request_items:
            raise past_limit("the number of items is", "request_items", limits)
        images = [ImageBytes(file.filename or "image", await file.read()) for file in files]
        check_pixels(images, limits)
        return images

    @api.post("/embed")
    async def embed(job: str, images: Images = [], texts: Texts = []) -> Response:  # noqa: B006
        """`image` and `text`: a unit vector for each input, in order."""
        files, vectors = await received(images, texts), {}
        if not files and not texts:
            raise UserError("send `images`, `texts` or both, as form fields")

        def of_images(every: list[ImageBytes]) -> list[list[float]]:
            return models.embedder(job).encode_images(every).tolist()

        def of_texts(every: list[str]) -> list[list[float]]:
            return models.embedder(job).encode_texts(every).tolist()

        if files:
            vectors["image"] = await batched((job, "image"), of_images, files)
        if texts:
            vectors["text"] = await batched((job, "text"), of_texts, texts)
        return _json(vectors)

    @api.post("/predict")
    async def predict(
        job: str,
        images: Images,
        labels: Texts = [],  # noqa: B006
        templates: Texts = [],  # noqa: B006
        question: Annotated[str | None, Form()] = None,
        min_score: Annotated[float, Form()] = DEFAULT_MIN_SCORE,
        generation: Annotated[str, Form(description='JSON, such as {"beams": 1, "prefix": "A photo of"}')] = "{}",
    ) -> Response:
        """What `queuepretrain predict --json` gives: zero-shot labels, captions, classes, boxes, masks or answers."""
        files, options = await received(images, labels * max(1, len(templates))), _options(generation)

        def work(every: list[ImageBytes]) -> list[dict[str, Any]]:
            from queuepretrain.inference.answers import answers

            found = answers(models.model(job), every, labels, templates, question, min_score, **options)
            return [{key: value for key, value in answer.items() if key != "mask"} for answer in found]

        # A sampled caption depends on its place in the batch, so such a call is batched with no other.
        alone = object() if options.keys() & set(SAMPLING) else None
        results = await batched((job, *labels, None, *templates, question, min_score, generation, alone), work, files)
        return _json([{"image": file.filename, **result} for file, result in zip(images, results, strict=True)])

    @api.post("/search")
    async def search(
        job: str,
        text: Annotated[str | None, Form()] = None,
        image: Annotated[UploadFile | None, File()] = None,
        top: Annotated[int, Form(ge=1, le=1000)] = 10,
    ) -> Response:
        """Among the job's own images. The first call embeds them all."""
        query, index = await received([image] if image else []), await run_in_threadpool(models.index, job)
        (matches,) = await batched(object(), lambda _: [index.search(text, query[0] if query else None, top)], [None])
        return _json([match | {"image": models.jobs.store.without_paths(match["image"])} for match in matches])

    @api.get("/images/{row}", response_class=Response)
    def thumbnail(job: str, row: int) -> Response:
        """A small JPEG of a search result."""
        images, file = models.index(job).images, io.BytesIO()
        if not 0 <= row < len(images):
            raise RefusalError(404, f"there is no image {row}")
        picture = preview(images[row], THUMBNAIL)
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        picture.save(file, "jpeg")
        return Response(file.getvalue(), media_type="image/jpeg")

    return api


def _options(generation: str) -> dict[str, Any]:
    try:
        options = dict(json.loads(generation))
    except (ValueError, TypeError):
        raise UserError("`generation` must be a JSON object") from None
    if unknown := options.keys() - GenerationConfig.model_fields.keys():
        raise UserError(f"`generation` has no option {min(map(str, unknown))}")
    return options


def _json(value: Any) -> Response:
    """FastAPI's own encoder visits each number in Python."""
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")
