"""How a model wants a picture brought to its input size. Models describe it, and the decoder carries it out."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Filter = Literal["bilinear", "bicubic"]


class Preprocessing(BaseModel):
    """Resize to `zoom` times the input size, then keep the centre. The defaults keep the whole picture."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    keeps_aspect: bool = False  # the shorter side is fitted, and the ends of the longer one are cut
    zoom: float = Field(default=1.0, ge=1, le=4)
    filter: Filter = "bicubic"
    # transformers resizes with torch and rounds a crop's corner down; timm and open_clip use Pillow and round to even.
    resizer: Literal["pillow", "transformers"] = "pillow"
    reduced_jpeg: bool = True  # decode a large JPEG at a fraction of its size, which is faster but not the same

    @property
    def crops(self) -> bool:
        return self.keeps_aspect or self.zoom > 1


WHOLE_PICTURE = Preprocessing.model_construct()
