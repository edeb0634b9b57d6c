"""Loading the model that `teacher.model` names."""

from pathlib import Path
from typing import NamedTuple

import torch

from queuepretrain.config.finetuning import EncoderConfig
from queuepretrain.config.pretraining import TeacherConfig
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.errors import UserError
from queuepretrain.models.coca.model import CoCa
from queuepretrain.models.description import CoCaDescription, DualEncoderDescription
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import DESCRIPTION, ModelFolder
from queuepretrain.models.published.choice import is_aligned_model
from queuepretrain.models.published.hub import hub_file, hub_name
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.text import TextTower


class Teacher(NamedTuple):
    image: ImageTower
    text: TextTower | None = None
    tokenizer: Tokenizer | None = None


def load_teacher(config: TeacherConfig, device: torch.device) -> Teacher:
    name = str(config.model)
    teacher = _dual_encoder(name) or Teacher(_image_model(name))
    if config.size:
        teacher.image.resize((config.size, config.size))
    for tower in filter(None, (teacher.image, teacher.text)):
        tower.to(device).eval()
    return teacher


def _dual_encoder(name: str) -> Teacher | None:
    """None for a model of images alone, and for a fine-tuned one."""
    if not (_is_ours(name) or is_aligned_model(name)):
        return None
    folder = ModelFolder(name)
    described = folder.description
    if not isinstance(described, DualEncoderDescription):
        return None
    kind = CoCa if isinstance(described, CoCaDescription) else DualEncoder
    encoder = folder.restore(lambda: kind.from_description(described))
    if described.images_only:
        return Teacher(encoder.image)
    tokenizer = Tokenizer.from_files(folder.tokenizer_files(), described.text.max_tokens)
    return Teacher(encoder.image, encoder.text, tokenizer)


def _is_ours(name: str) -> bool:
    if repository := hub_name(name):
        return hub_file(repository, DESCRIPTION) is not None
    return any(Path(name, file).is_file() for file in (DESCRIPTION, "run.json", f"model/{DESCRIPTION}"))


def _image_model(name: str) -> ImageTower:
    from queuepretrain.formats.choice import starting_encoder

    try:
        return starting_encoder(name, EncoderConfig())
    except UserError as error:
        hint = "" if hub_name(name) or Path(name).exists() else ". A timm model's name starts with timm/"
        raise UserError(str(error).replace("init=", "teacher.model=") + hint) from None
