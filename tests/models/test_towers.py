import json
import pickle
import shutil

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

import queuepretrain as qp
from queuepretrain.config.pretraining import ImageConfig, TextConfig
from queuepretrain.data.tokenizer import Tokenizer
from queuepretrain.models.fast.attention import attend
from queuepretrain.models.fast.vit import embed
from queuepretrain.models.towers.image import ImageTower
from queuepretrain.models.towers.random_start import POSITION_STD, start_vit
from queuepretrain.models.towers.text import TextTower
from queuepretrain.models.towers.timm_backbone import create_backbone

NARROW = {"depth": 2, "embed_dim": 32, "num_heads": 2}
TEXTS = ["a red circle", "a blue square at the top left on grey", ""]


def image_tower(model="deit_tiny_distilled_patch16_224", **settings):
    config = ImageConfig(**{"model": model, "pretrained": False, "size": 64} | settings)
    tower = ImageTower.from_config(config, 8)
    tower.drop_patches(config.patch_drop)
    tower.freeze(config.freeze)
    return tower


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("deit_tiny_distilled_patch16_224", NARROW),
        ("vit_tiny_patch16_224", NARROW),
        ("vit_tiny_patch16_224", NARROW | {"global_pool": "avg"}),
        ("deit3_small_patch16_224", NARROW),
        ("vit_small_patch14_dinov2", NARROW),
        ("vit_small_patch14_reg4_dinov2", NARROW),
        ("resnet10t", {}),
    ],
)
def test_the_image_tower_equals_timms_own_forward(model, options):
    tower, pixels = image_tower(model, options=options).eval(), torch.randint(256, (3, 3, 64, 64), dtype=torch.uint8)
    for name, parameter in tower.named_parameters():
        if name.endswith("gamma"):  # layer scale starts near 0, which would hide the blocks
            parameter.data.fill_(1)
    assert tower.takes_shortcut == (model != "resnet10t")
    torch.testing.assert_close(tower.pooled(pixels), tower.backbone(tower.normalise(pixels)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "rows", "prefix"),
    [("vit_tiny_patch16_224", 37, 1), ("deit_tiny_distilled_patch16_224", 38, 2), ("deit3_small_patch16_224", 36, 0)],
)
def test_a_local_checkpoint_is_resized_with_its_prefix_rows_kept(tmp_path, model, rows, prefix):
    source = timm.create_model(model, img_size=64, **NARROW)
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": model, "model_args": NARROW | {"img_size": 64}, "pretrained_cfg": source.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tower = image_tower(str(tmp_path), pretrained=True, size=96)
    assert tower.backbone.pos_embed.shape[1] == rows
    assert torch.equal(tower.backbone.pos_embed[:, :prefix], source.pos_embed[:, :prefix])
    assert torch.equal(tower.backbone.blocks[1].mlp.fc1.weight, source.blocks[1].mlp.fc1.weight)
    ImageTower.from_description(tower.description, 8).load_state_dict(tower.state_dict())


@pytest.mark.parametrize("model", ["deit_tiny_distilled_patch16_224", "deit3_small_patch16_224"])
def test_a_random_vit_starts_with_smooth_positions_and_attention_to_like_tokens(model):
    vit, description = create_backbone(model, False, (64, 128), {"depth": 1})
    start_vit(ImageTower(vit, description))
    grid = vit.pos_embed.detach()[0, -32:].view(4, 8, -1)
    assert grid.std().item() == pytest.approx(POSITION_STD, rel=0.1)
    likeness = torch.cosine_similarity(grid[0, 0], grid, dim=2)
    assert min(likeness[0, 1], likeness[1, 0]) > 0.45 and max(likeness[0, 7], likeness[3, 0]) < 0.25
    query, key, _ = vit.blocks[0].attn.qkv(torch.randn(20, vit.embed_dim)).chunk(3, 1)
    assert (query @ key.T).argmax(1).tolist() == list(range(20))


def test_patch_dropping_keeps_both_of_deits_tokens():
    tower, pixels = image_tower(options=NARROW, patch_drop=0.5), torch.rand(2, 3, 64, 64) * 255
    dropped, whole = embed(tower.backbone, pixels), embed(tower.backbone.eval(), pixels)
    assert (dropped.shape[1], whole.shape[1]) == (10, 18)
    assert torch.equal(dropped[:, :2], whole[:, :2])


@pytest.mark.parametrize("family", ["roberta", "bert", "xlm-roberta", "distilbert"])
def test_packed_text_equals_transformers_at_any_padding(scenes, tmp_path, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 400}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).save_pretrained(tmp_path)
    tower = TextTower.from_config(TextConfig(model=str(tmp_path)), 8)
    assert tower.backbone.training
    tokenizer = Tokenizer.from_pretrained(str(scenes / "text"), 64)
    reference = transformers.AutoModel.from_pretrained(tmp_path)
    expected = torch.cat([reference(torch.tensor([ids]))[0].mean(1) for ids in tokenizer.encode(TEXTS)])
    for few_shapes in (False, True):
        batch = tokenizer.collate(tokenizer.encode(TEXTS), few_shapes)
        torch.testing.assert_close(tower.pooled(*batch), expected, atol=1e-5, rtol=1e-4)
    tower.pooled(*batch).sum().backward()
    assert tower.word_table.weight.grad.is_sparse
    assert all(parameter.grad is not None for parameter in tower.backbone.parameters())


def test_the_longest_text_fits_robertas_positions(scenes):
    tower = TextTower.from_config(TextConfig(model=str(scenes / "text"), pretrained=False, max_tokens=999), 8)
    batch = Tokenizer.from_pretrained(str(scenes / "text"), tower.max_tokens)(["red " * 500])
    assert batch.tokens.shape == (1, 128)
    assert tower(*batch).isfinite().all()


def test_typed_control_tokens_stay_text_in_workers_too(scenes):
    tokenizer = pickle.loads(pickle.dumps(Tokenizer.from_pretrained(str(scenes / "text"), 64)))
    ids = tokenizer.encode(["<s> big <pad> </s>"])[0]
    assert (ids[0], ids[-1]) == (0, 2)
    assert min(ids[1:-1]) > 3


def test_a_folder_without_a_tokenizer_is_refused(scenes, tmp_path):
    shutil.copy(scenes / "text/config.json", tmp_path)
    with pytest.raises(qp.UserError, match="tokenizer"):
        Tokenizer.from_pretrained(str(tmp_path), 64)


def test_freezing_part_of_a_tower(scenes):
    text = TextTower.from_config(TextConfig(model=str(scenes / "text"), pretrained=False), 8)
    text.freeze(1)
    for tower, parts in ((image_tower(options=NARROW, freeze=1), ("blocks.1.", "norm.")), (text, "encoder.layer.1.")):
        for name, parameter in tower.backbone.named_parameters():
            assert parameter.requires_grad == name.startswith(parts), name
        assert tower.projection.weight.requires_grad


def test_a_frozen_resnet_keeps_its_statistics():
    tower = image_tower("resnet10t", freeze="all").train()
    tower(torch.rand(2, 3, 64, 64) * 255)
    assert not tower.backbone.bn1.running_mean.any()


def test_bf16_attention_equals_the_fused_kernel():
    inputs, mask = torch.randn(3, 2, 5, 2, 8), torch.tensor([[1, 1, 1, 0, 0], [1] * 5]).bool()[:, None, None]
    torch.testing.assert_close(attend(*inputs.bfloat16(), mask).float(), attend(*inputs, mask), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("vit_base_patch32_clip_224.openai", "QuickGELU"),
        ("timm/vit_base_patch32_clip_224.openai", "QuickGELU"),
        ("vit_base_patch32_clip_224.laion2b", "GELU"),
    ],
)
def test_a_clip_in_timm_has_the_activation_that_it_was_trained_with(name, activation, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **options: create(name, **options))
    backbone, described = create_backbone(name, True, (64, 64), NARROW)
    for network in (backbone, ImageTower.from_description(described).backbone):
        assert type(network.blocks[0].mlp.act).__name__ == activation
