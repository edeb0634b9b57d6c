"""The fields of a call to a model. A field that is not known is refused, since ignoring it would drop an input."""

import difflib
from functools import cache
from typing import Annotated, Any, ClassVar, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, ValidationError, WithJsonSchema
from starlette.requests import Request

from queuepretrain.data.refs import ImageBytes
from queuepretrain.errors import UserError
from queuepretrain.server.routes.multipart import Fields, multipart_fields

Image = Annotated[InstanceOf[ImageBytes], WithJsonSchema({"type": "string", "format": "binary"})]


class Form(BaseModel):
    model_config: ClassVar[ConfigDict] = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    async def of(cls, request: Request) -> Self:
        values: dict[str, Any] = {}
        for name, value in await _fields(request):
            if name in _lists(cls):
                values.setdefault(name, []).append(value)
            elif name not in cls.model_fields:
                close = difflib.get_close_matches(name[:50], cls.model_fields, 1)
                advice = f"did you mean `{close[0]}`?" if close else f"the fields are {', '.join(cls.model_fields)}"
                raise UserError(f"this call has no field `{name[:50]}`: {advice}")
            elif name in values:
                raise UserError(f"`{name}` takes one value, and was given several")
            elif value != "":
                values[name] = value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            problem = "send it as a file" if fault["type"] == "is_instance_of" else fault["msg"]
            raise UserError(f"{fault['loc'][0]}: {problem}") from None

    @classmethod
    def body(cls) -> dict[str, Any]:
        """For a route's `openapi_extra`."""
        return {"requestBody": {"content": {"multipart/form-data": {"schema": cls.model_json_schema()}}}}


class EmbedForm(Form):
    images: list[Image] = Field(default_factory=list, examples=["cat.jpg"])
    """Pictures or clips. Send these, `texts`, or both."""
    texts: list[str] = Field(default_factory=list, examples=["a cat"])
    """Repeat the field for each."""


class PredictForm(Form):
    images: list[Image] = Field(examples=["cat.jpg"])
    """Pictures or clips. Repeat the field for each."""
    labels: list[str] = Field(default_factory=list, examples=["cat", "dog"])
    """For a pretrained model to choose among. With none, a CoCa writes a caption."""
    templates: list[str] = []
    """Phrases with `{}` where a label goes."""
    question: str | None = None
    """For a model that answers questions."""
    min_score: float | None = Field(default=None, allow_inf_nan=False)
    """Boxes and labels that score less are left out. Default: the model's own threshold."""
    generation: str = "{}"
    """Captioning's options as JSON, such as `{"beams": 1, "prefix": "A photo of"}`."""


class SearchForm(Form):
    text: str | None = Field(default=None, examples=["a red circle"])
    """Send this or `image`."""
    image: Image | None = None
    """A picture to find others like."""
    top: int = Field(default=10, ge=1, le=1000)
    """How many matches."""


class PictureForm(Form):
    image: Image = Field(examples=["scan.tiff"])
    """In any format that training reads."""


@cache
def _lists(form: type[Form]) -> set[str]:
    return {name for name, field in form.model_fields.items() if get_origin(field.annotation) is list}


async def _fields(request: Request) -> Fields:
    content_type = request.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/form-data"):
        return multipart_fields(content_type, await request.body())
    return [(name, str(value)) for name, value in (await request.form()).multi_items()]
