"""What one request may ask of the server. `serve --limit NAME=N` changes one."""

from collections.abc import Iterable

from pydantic import Field

from queuepretrain.config.schema import Section
from queuepretrain.data.images import ImageSource, pixel_count
from queuepretrain.errors import UserError

GB, MB = 2**30, 2**20
SPARE_DISK = GB


class Limits(Section):
    upload_gb: float = Field(default=100, gt=0)
    unpacked_gb: float = Field(default=200, gt=0)
    files: int = Field(default=5_000_000, gt=0)
    megapixels: float = Field(default=120, gt=0)
    steps: int = Field(default=2_000_000, gt=0)
    waiting_jobs: int = Field(default=100, gt=0)
    request_mb: float = Field(default=64, gt=0)  # any body but an upload's
    request_items: int = Field(default=1000, gt=0, le=1000)  # images, texts or labels in one call to a model


class RefusalError(UserError):
    """With the HTTP status that says why."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_pixels(images: Iterable[ImageSource], limits: Limits) -> None:
    for image in images:
        if pixel_count(image) > limits.megapixels * 1e6:
            raise past_limit(f"{image} has a number of pixels", "megapixels", limits)


def past_limit(what: str, name: str, limits: Limits) -> RefusalError:
    return RefusalError(413, f"{what} past this server's limit, {name}={getattr(limits, name):g}")
