"""An adapting run's module and data, brought to where the first step can be taken."""

from queuepretrain.config.pretraining import PretrainConfig, TowerConfig
from queuepretrain.data.history import trained_on
from queuepretrain.data.splits import Splits
from queuepretrain.errors import UserError
from queuepretrain.models.description import DualEncoderDescription
from queuepretrain.models.dual_encoder import DualEncoder
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.hardware import choose_device
from queuepretrain.models.towers.tower import Tower
from queuepretrain.objectives.pair_loss import AnyPairLoss
from queuepretrain.runs.adapting.encoded import EncodedData
from queuepretrain.runs.adapting.module import AdaptModule
from queuepretrain.runs.adapting.slicing import split_off_slice
from queuepretrain.training.pairs.augment import Augment
from queuepretrain.training.pairs.data import PairDataModule


def adapting_parts(
    config: PretrainConfig, encoder: DualEncoder, splits: Splits, loss: AnyPairLoss | None, augment: Augment | None
) -> tuple[AdaptModule, PairDataModule]:
    assert config.init
    start = ModelFolder(config.init).description
    assert isinstance(start, DualEncoderDescription)
    if splits.has_clips or start.image.frames > 1:
        raise UserError("adapting is for still images: for clips, give init to another preset")
    for tower, settings in ((encoder.image, config.image), (encoder.text, config.text)):
        _freeze_lower_blocks(tower, settings, config)
    rest, slice_rows = split_off_slice(splits, trained_on(config.init))
    data = PairDataModule(config, encoder, rest)
    splits.report(data.tokenizer)
    module = AdaptModule(data.config, encoder, start, loss, augment)

    encoder.to(choose_device(config.train.accelerator)).eval()
    encoded = EncodedData(data.config, encoder, data.tokenizer, rest, slice_rows, splits.val)
    encoded.encode(module.constant_sides)
    module.begin(encoded)
    encoder.train()
    return module, data


def _freeze_lower_blocks(tower: Tower, settings: TowerConfig, config: PretrainConfig) -> None:
    upper = config.adapt.blocks
    if settings.freeze or upper == "all":
        return
    depth = len(tower.layers()) - 1
    tower.freeze(max(0, depth - upper) if upper else "all")
