"""The settings that every kind of run has. The settings page is generated from the fields' docstrings."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator

from queuepretrain.config.access import Open
from queuepretrain.config.names import DeviceName

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _typed(value: object) -> object:
    """Settings arrive as text, and another library's options have no schema to give them a type."""
    match value:
        case dict():
            return {key: _typed(item) for key, item in value.items()}
        case list():
            return [_typed(item) for item in value]
        case str() if value:
            for parse in (int, float, yaml.safe_load):
                with suppress(ValueError, yaml.YAMLError):
                    return parse(value)
    return value


def _path_of(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def _model_name(value: object) -> Path | str:
    """A hub name such as `google/siglip-base-patch16-224` stays text, unless a folder has that name."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a folder or a hub name")
    if isinstance(value, str) and HUB_NAME.fullmatch(value) and not os.path.exists(value):
        return value
    return _absolute(Path(value))


def _blocks(value: object) -> object:
    return {"true": "all", "false": 0}.get(str(value).lower(), value)


Options = Annotated[dict[str, Any], BeforeValidator(_typed)]
Location = Annotated[Path, BeforeValidator(_path_of), AfterValidator(_absolute)]
ModelName = Annotated[Path | str, PlainValidator(_model_name), PlainSerializer(str, when_used="json")]
Freeze = Annotated[Annotated[int, Field(ge=0)] | Literal["all"], BeforeValidator(_blocks)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
InferencePrecision = Literal[Precision, "int8"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)


class LoopConfig(Section):
    batch_size: Open[int] = Field(default=32, ge=1)
    """Samples a step, on each device."""
    steps: Open[int | None] = Field(default=None, ge=1)
    """Length of the run. Setting one of `steps` and `epochs` clears a preset's other."""
    epochs: Open[float | None] = Field(default=None, gt=0)
    """Length of the run in passes over the data."""
    lr: Open[float] = Field(default=1e-4, gt=0)
    """Peak learning rate."""
    optimizer: Open[Literal["adamw", "muon"]] = "adamw"
    """For the blocks' matrices. Box and mask heads use Muon, the word table a row-wise rule, and all else AdamW."""
    weight_decay: Open[float] = Field(default=0.1, ge=0)
    """Decoupled decay of matrices."""
    warmup: Open[float] = Field(default=0.1, ge=0, lt=1)
    """Share of the run over which the rate rises. It then falls in a straight line to zero."""
    clip: Open[float] = Field(default=1.0, gt=0)
    """Largest gradient norm."""
    seed: Open[int] = Field(default=0, ge=0, lt=2**31)
    """Decides the starting weights, the order of the data and every random draw."""
    accelerator: Open[DeviceName] = "auto"
    """`auto` takes a GPU if there is one. `mps` is Apple's."""
    devices: int = Field(default=1, ge=1, le=64)
    """GPUs, or CPU processes, on each node. `torchrun` and SLURM set it."""
    nodes: int = Field(default=1, ge=1)
    """Machines. `torchrun` and SLURM set it."""
    precision: Open[Precision] = "auto"
    """`auto` is bf16 where the hardware has it, else fp16 with loss scaling on CUDA, and fp32 on a CPU or `mps`."""
    checkpoint_activations: Open[bool] = False
    """Recompute each block in the backward pass: less memory, about a third more arithmetic."""
    cuda_graphs: bool | None = None
    """Record whole steps on one CUDA GPU and replay them. Default: in pretraining, where it is known to be safe."""
    validate_every: Open[int | None] = Field(default=None, ge=1)
    """Steps between validations. Default: a quarter of the run, between 250 and 2,000."""
    checkpoint_every: Open[int | None] = Field(default=None, ge=1)
    """Steps between checkpoints. Default: by the clock, each minute or 50 times as long as a save takes."""
    log_every: Open[int] = Field(default=20, ge=1)
    """Steps between lines of `metrics.jsonl`."""
    logger: Literal["wandb", "mlflow"] | None = None
    """Also send those lines and the settings to Weights & Biases or MLflow."""

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def total_batch(self) -> int:
        return self.batch_size * self.ranks


class RunConfig(Section):
    out: Location | None = None
    """The run folder. Required."""
