import json

import pytest
import torch
from annotated_scenes import write_classes

import queuepretrain as qp
from queuepretrain.config.pretraining import TextConfig
from queuepretrain.models.towers import image, text
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.timm_backbone import create_backbone

SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2]}


def test_a_swin_fine_tuned_at_a_new_size_loads(tmp_path):
    data = {"train": write_classes(tmp_path / "train"), "val": write_classes(tmp_path / "val", seed=1)}
    encoder = {"model": "swin_tiny_patch4_window7_224", "options": SWIN, "height": 64, "width": 96}
    loop = {"steps": 2, "precision": "fp32", "accelerator": "cpu"}
    run = qp.finetune(task="classification", init="random", data=data, image=encoder, train=loop, out=tmp_path / "run")
    assert qp.evaluate(run, data["val"])["accuracy"] == run.metrics["accuracy"]
    stored = json.loads((run.model / "model.json").read_text())
    assert stored.keys() & {"text", "caption", "mask_values"} == {"mask_values"}  # as 0.1.0 needs to read it


@pytest.mark.parametrize("model", ["swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256"])
def test_a_description_that_leaves_something_out_is_refused(model, monkeypatch):
    """Swin v2's weights fit any window, so it would load as another network."""
    tower = ImageTower(*create_backbone(model, False, None, SWIN))
    tower.resize((128, 128))
    assert tower.backbone.training

    def without_windows(backbone, described, size):
        backbone.set_input_size(img_size=size)
        return described.changed(size=size, options=described.options | {"img_size": list(size)})

    monkeypatch.setattr(image, "resized_backbone", without_windows)
    with pytest.raises(qp.UserError, match=r"at 64x64 px would not run, or not load again .*\.attn\..* would differ"):
        tower.resize((64, 64))


def test_so_is_one_that_gives_the_same_shapes_and_other_outputs():
    backbone, described = create_backbone("test_resnet", False, None, {"act_layer": "gelu"})
    with pytest.raises(qp.UserError, match="its output would differ"):
        ImageTower(backbone, described.changed(options={})).resize((32, 32))


def test_so_is_a_text_tower_and_the_check_draws_no_random_number(scenes, monkeypatch):
    def next_draw():
        torch.manual_seed(0)
        text.TextTower.from_config(config, 8)
        return torch.rand(())

    config = TextConfig(model=str(scenes / "text"), pretrained=False, options={"num_hidden_layers": 1})
    with monkeypatch.context() as patch:
        patch.setattr(text, "check_rebuilds", lambda *_: None)
        unchecked = next_draw()
    assert next_draw() == unchecked
    described = text.TextTower.description.fget
    two_layers = property(
        lambda self: described(self).changed(config=described(self).config | {"num_hidden_layers": 2})
    )
    monkeypatch.setattr(text.TextTower, "description", two_layers)
    with pytest.raises(qp.UserError, match=r"encoder\.layer\.1\..* would differ"):
        next_draw()
