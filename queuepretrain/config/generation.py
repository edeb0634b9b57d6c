"""How captions are generated."""

from typing import Any

from pydantic import Field, model_validator

from queuepretrain.config.schema import Section

DEFAULT_BEAMS = 3
SAMPLING = ("top_k", "top_p", "temperature")


class GenerationConfig(Section):
    beams: int = Field(default=DEFAULT_BEAMS, ge=1, le=32)
    top_k: int | None = Field(default=None, ge=1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    temperature: float | None = Field(default=None, ge=0.01)
    prefix: str = ""
    max_tokens: int = Field(default=40, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**63)

    @property
    def samples(self) -> bool:
        return any(getattr(self, name) for name in SAMPLING)

    @model_validator(mode="before")
    @classmethod
    def _samples_one_beam(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not any(given.get(name) for name in SAMPLING):
            return given
        if str(given.get("beams", 1)) != "1":
            raise ValueError("choose beams, or sampling by top_k, top_p and temperature, not both")
        return given | {"beams": 1}
