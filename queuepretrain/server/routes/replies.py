"""The shapes of the API's replies. The API page is drawn from them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from queuepretrain.server.limits import Limits


class Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, protected_namespaces=())


class Preset(Reply):
    name: str
    objective: str
    init: str | None
    teacher: str | None
    image_model: str | None
    pretrained: bool
    """Whether its towers start from published weights."""


class Offered(Reply):
    init: list[str]
    """For `init` in a pretraining job."""
    encoders: list[str]
    """For `init` in a fine-tuning job."""
    teachers: list[str]
    """For `teacher.model`."""


class Server(Reply):
    version: str
    presets: list[str]
    """The first is the default."""
    about_presets: list[Preset]
    models: Offered
    limits: Limits


class Upload(Reply):
    upload: str
    files: dict[str, int]
    """The bytes of each."""
    expires: float
    """In seconds since 1970."""


class Received(Reply):
    bytes: int


class Box(Reply):
    label: str
    score: float | None = None
    box: list[float]
    """Left, top, right and bottom, in pixels."""


class Segment(Reply):
    label: str
    value: int
    pixels: int
    rle: dict[str, Any]
    """COCO's run lengths."""


class Example(Reply):
    image: str
    picture: str
    """A small JPEG, as a `data:` URL."""
    text: str | None = None
    objects: list[Box] | None = None
    size: list[int] | None = None
    """The width and height that the boxes refer to."""
    segments: list[Segment] | None = None


class Class(Reply):
    name: str
    count: int | None


class Data(Reply):
    kind: str | None = None
    """`pairs`, `clicks`, `images`, or a fine-tuning task."""
    layout: str = ""
    samples: int
    """To train on."""
    images: int | None = None
    val_images: int | None = None
    held_out: bool = False
    """Whether the validation images are taken from the training part."""
    from_labels: bool = False
    """Whether the captions are made from class names."""
    class_count: int | None = None
    classes: list[Class] = []
    """The first 100."""
    notes: list[str] = []
    """What is left out and why, and other remarks."""
    problems: list[str]
    """The first unreadable images."""
    examples: list[Example] = []


class Reading(Reply):
    kinds: list[Data]
    """Each way in which the files can be trained on, the likeliest first."""
    refusals: dict[str, str]
    """Why each other kind cannot use them."""
    likeliest_refusal: str | None
    """If the files seem meant for a kind that refused them, that kind."""
    tables: list[str]
    """Files that `data.train` or `data.val` might name."""


class Plan(Reply):
    verb: Literal["pretrain", "finetune"]
    preset: str | None
    objective: str | None


class Estimate(Reply):
    steps: int
    seconds: float | None
    """Null while the first job on this server has yet to show its speed."""
    basis: Literal["job", "machine"] | None
    """Scaled from the speed of an earlier job, or more roughly from a short timing of the machine."""
    downloads: bool
    """Whether a model has to be fetched first, which is not counted."""


class Abilities(Reply):
    can: list[str]
    """Among `embed`, `search_by_text`, `search_by_image`, `label`, `caption` and the fine-tuning tasks."""
    formats: dict[str, str]
    """What each download holds."""
    min_score: float | None
    """Its own threshold."""


class Job(Reply):
    id: str
    number: int
    name: str
    state: Literal["queued", "running", "finished", "failed", "cancelled"]
    error: str | None
    created: float
    preset: str | None
    task: str
    """A pretraining objective, or a fine-tuning task."""
    settings: dict[str, Any]
    """As its request gave them."""
    needs: list[str]
    """The jobs that it starts or learns from."""
    layout: str = ""
    samples: int
    skipped_images: int
    notes: list[str] = []
    """What is left out of the data and why, and other remarks."""
    problems: list[str]
    """The first unreadable images."""
    step: int
    steps: int
    seconds_a_step: float | None
    loss: float | None
    metrics: dict[str, float]
    """The last validation's scores; once it has finished, its model's."""
    evaluated: bool
    """Whether its report has been written."""
    model: Abilities | None
    """Once it has finished."""


class Evaluation(Reply):
    metric: str
    before: float | None
    baseline: str
    """What scored `before`: the starting model, or chance."""
    after: float
    verdict: str | None
    """Against a starting model: `better`, `worse`, `within noise` or `too few to tell`."""
    scores: dict[str, Any]


class Vectors(Reply):
    image: list[list[float]] | None = None
    """A unit vector for each of `images`, in order."""
    text: list[list[float]] | None = None
    """The same for `texts`."""


class Answer(Reply):
    image: str
    label: str | None = None
    labels: list[str] | None = None
    caption: str | None = None
    answer: str | None = None
    score: float | None = None
    scores: dict[str, float] | None = None
    """Best first."""
    objects: list[Box] | None = None
    segments: list[Segment] | None = None


class Match(Reply):
    image: str
    score: float
    """A cosine."""
    row: int
    """For `GET /api/jobs/{job}/images/{row}`."""
