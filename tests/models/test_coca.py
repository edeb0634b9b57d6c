import csv
import json

import pytest
import torch
from annotated_scenes import write_classes, write_coco, write_masks
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import queuepretrain as qp
from queuepretrain.data.splits import read_splits
from queuepretrain.generated.scenes import random_scenes
from queuepretrain.metrics.captions import caption_scores
from queuepretrain.models.coca.generation import CachedDecoder, _top
from queuepretrain.models.fast.packed_layers import Packing
from queuepretrain.objectives import captioning

TEXTS = ["a red circle at the top left on grey", "a blue square"]


@pytest.fixture(scope="module")
def model(coca):
    return qp.load(coca)


@pytest.fixture(scope="module")
def images(scenes):
    return sorted((scenes / "val").iterdir())


def logits_of(network, pixels, tokens, mask):
    packing = Packing.of(mask, mask.flatten().nonzero()[:, 0], causal=True)
    states = network.text.states(tokens, packing)
    return network.head(
        packing.by_item(
            network.decoder(network.text, states, packing, network.decoder.read(network.image.context(pixels)))
        )
    )


@pytest.mark.parametrize("unfused", [False, True], ids=["sdpa", "eager"])
def test_no_token_sees_a_later_one_and_padding_teaches_nothing(model, unfused):
    network, pixels, batch = model.network, torch.rand(2, 3, 32, 32) * 255, model.tokenizer(TEXTS)
    changed = batch.tokens.clone()
    changed[:, 4] = 9
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=unfused):
        before, after = (logits_of(network, pixels, tokens, batch.mask)[0] for tokens in (batch.tokens, changed))
        assert torch.equal(before[:4], after[:4])
        assert not torch.allclose(before[4], after[4])
        outputs = []
        for length in (12, 32):
            tokens, mask = (functional.pad(x, (0, length - x.shape[1]), value=1 - i) for i, x in enumerate(batch[:2]))
            output = network(pixels, tokens, mask, functional.pad(mask.flatten().nonzero()[:, 0], (0, length)))
            assert (output.targets >= 0).sum() == batch.mask.sum() - 2
            outputs.append((output.text, qp.caption_loss(output.states, *network.head.parameters(), output.targets)))
    torch.testing.assert_close(*outputs, atol=1e-5 + 0.02 * unfused, rtol=1e-5 + 0.02 * unfused)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_lower_half_is_transformers_own_causal_model(model, attention):
    text, batch = model.text_tower, model.tokenizer(TEXTS)
    text.backbone.set_attn_implementation(attention)
    words, last = text.word_table(batch.tokens).detach(), ([0, 1], batch.mask.sum(1) - 1)
    words[last] = text.designated.detach()
    expected = text.backbone(inputs_embeds=words, attention_mask=batch.mask.long())[0][last]
    for inputs in (batch, batch[:2]):
        torch.testing.assert_close(text.pooled(*inputs), expected, atol=1e-5, rtol=1e-4)


@given(st.integers(1, 30), st.integers(2, 40), st.integers(1, 9))
def test_the_chunked_loss_and_its_gradients_are_cross_entropys(count, classes, rows):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((count, 5), (classes, 5), (classes,))]
    targets = torch.randint(-1, classes, (count,))
    expected = functional.cross_entropy(functional.linear(*inputs), targets, ignore_index=-1, reduction="sum")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(captioning, "LOGITS_AT_ONCE", {"cpu": 1})
        patch.setattr(captioning, "MIN_ROWS_AT_ONCE", rows)
        loss = qp.caption_loss(*inputs, targets)
    torch.testing.assert_close(
        *((x, torch.autograd.grad(3 * x, inputs)) for x in (loss, expected)), atol=1e-4, rtol=1e-4
    )


def test_the_loss_in_bf16_is_close():
    inputs, targets = (
        [torch.randn(s, requires_grad=True) for s in ((300, 8), (50, 8), (50,))],
        torch.randint(-1, 50, (300,)),
    )
    with torch.autocast("cpu", torch.bfloat16):
        half = qp.caption_loss(*inputs, targets)
    full = qp.caption_loss(*inputs, targets)
    for ours, exact in zip(*((x, *torch.autograd.grad(x, inputs)) for x in (half, full)), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@given(st.integers(5, 3000), st.integers(1, 5))
def test_the_blockwise_top_is_topk(width, count):
    values = torch.rand(3, width).argsort(1).float()
    torch.testing.assert_close(tuple(_top(values, count)), tuple(values.topk(count)))


def test_the_cache_gives_the_whole_passs_logits(model):
    network, pixels, tokens = model.network, torch.rand(2, 3, 32, 32) * 255, model.tokenizer(TEXTS[:1] * 2).tokens
    with torch.no_grad():
        decoder = CachedDecoder(network, network.image.context(pixels))
        stepped = torch.stack([decoder(column) for column in tokens.T[:-1]], 1)
        whole = logits_of(network, pixels, tokens, torch.ones_like(tokens).bool())
    torch.testing.assert_close(stepped, whole[:, :-1], atol=1e-4, rtol=1e-4)


def test_captions_describe_their_images(coca, scenes, cli):
    code, out, _ = cli("predict", coca.path, scenes / "val", "--json")
    pairs = list(zip(json.loads(out), random_scenes(60, 1, (32, 32), most_things=1), strict=True))
    assert code == 0
    assert sum(result["caption"].endswith(scene.background) for result, scene in pairs) > 54
    assert sum(scene.things[0].colour in result["caption"] for result, scene in pairs) > 30  # chance is 8
    scores = qp.evaluate(coca, scenes / "val.csv")
    assert scores["mean_recall"] == pytest.approx(coca.metrics["mean_recall"])
    assert scores["cider"] > 3
    assert 0.4 < scores["bleu4"] < scores["rouge_l"] <= 1


def test_a_caption_does_not_depend_on_its_batch(small, scenes, images, tmp_path):
    rows = [(image, "a red circle " * (1 + n % 3) + "on grey" * (n % 2)) for n, image in enumerate(images)]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    settings = small | {"data.train": tmp_path / "t.csv", "train.steps": 150, "train.lr": 3e-3, "caption.lr": 1e-2}
    model = qp.load(qp.pretrain("coca_micro", **settings, out=tmp_path / "run"))
    for beams in (1, 4):
        together = model.caption(images[:20], beams=beams)
        assert together == [model.caption(image, beams=beams)[0] for image in images[:20]]
        assert len({len(caption) for caption in together}) > 1
        assert not any("</s>" in caption for caption in together)


def test_sampling_and_prefixes(model, images):
    greedy = model.caption(images[:8], beams=1)
    assert model.caption(images[:8], top_k=1) == model.caption(images[:8], top_p=1e-6) == greedy
    sampled = [model.caption(images[:8], top_p=0.95, temperature=2, seed=seed) for seed in (0, 0, 1)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert all(text.startswith("a pink square at") for text in model.caption(images[:3], prefix="a pink square "))
    assert [len(text.split()) for text in model.caption(images[:2], max_tokens=3)] == [3, 3]
    with pytest.raises(qp.UserError, match="not both"):
        model.caption(images[0], beams=2, top_k=5)


def test_caption_scores_of_known_cases():
    truth = [["A dog runs on the grass.", "a brown dog"], ["Two men ride their bikes"], ["a red car is parked"]]
    perfect = caption_scores(["a dog runs on the grass", "two men ride their bikes!", "A red car is parked"], truth)
    assert (perfect["bleu4"], perfect["rouge_l"]) == pytest.approx((1, 1))
    assert caption_scores(["x", "", "z"], truth) == pytest.approx({"bleu4": 0, "rouge_l": 0, "cider": 0}, abs=1e-6)


@pytest.mark.parametrize("settings", [{"caption.pooler": "patches"}, {"caption.contrastive_weight": 0}], ids=str)
def test_a_dual_encoder_is_the_starting_backbone(trained, small, images, tmp_path, settings):
    data = {key: value for key, value in small.items() if key.startswith(("data.", "train."))}
    run = qp.pretrain("coca", init=trained, **data, **settings, image={"freeze": "all"}, out=tmp_path / "a")
    source, model = qp.load(trained), qp.load(run)
    assert torch.equal(model.image_tower.backbone.pos_embed, source.image_tower.backbone.pos_embed)
    upper = model.network.decoder.layers[0].output.dense.weight
    torch.testing.assert_close(
        upper, source.text_tower.backbone.encoder.layer[1].output.dense.weight, atol=1e-3, rtol=0
    )
    assert len(qp.load(qp.pretrain("coca", init=run, **data, out=tmp_path / "b")).caption(images[:2])) == 2


def test_sources_mix_by_weight_and_one_label_is_one_text(small, tmp_path):
    extra = {"data.sources.shapes": {"path": write_classes(tmp_path / "classes", 30), "weight": 0.25}}
    config = qp.pretrain_config("coca_micro", **small, **extra)
    data = qp.PairDataModule(config, qp.DualEncoder.from_config(config))
    ids = torch.cat([data.train.of_step(step, 16, 0, None, False)["ids"] for step in range(25)])
    labels = [text for text in map(data.train.pairs.texts.__getitem__, ids[:, 1]) if text.startswith("a photo")]
    assert len(labels) == 100
    assert set(labels) == {f"a photo of a {name}" for name in ("white", "grey", "black")}
    assert read_splits(config).samples == 230
    assert qp.pretrain("coca_micro", **small, **extra, out=tmp_path / "run").is_finished


def test_a_folder_with_both_splits_trains_on_its_training_part(tmp_path):
    write_classes(tmp_path / "train", 30)
    write_classes(tmp_path / "val", 9, 1)
    splits = read_splits(qp.pretrain_config(data={"train": tmp_path, "val": tmp_path}))
    assert (len(splits.train), len(splits.val)) == (30, 9)


def test_a_category_column_never_stands_in_for_captions_unasked(small, images, tmp_path):
    (tmp_path / "t.csv").write_text(
        "image,name,category\n" + "".join(f"{i},x,c{n % 2}\n" for n, i in enumerate(images))
    )
    with pytest.raises(qp.UserError, match="no text column"):
        read_splits(qp.pretrain_config(data={"train": tmp_path / "t.csv"}))
    config = qp.pretrain_config(data={"train": tmp_path / "t.csv", "label_column": "category", "label_template": "{}!"})
    assert read_splits(config).train.texts == ["c0!", "c1!"]


@pytest.mark.parametrize(
    ("task", "write", "head"),
    [
        ("classification", write_classes, {"pooler": "attention"}),
        ("detection", write_coco, {}),
        ("segmentation", write_masks, {}),
    ],
)
def test_its_image_tower_starts_every_head(coca, model, tmp_path, task, write, head):
    data, image = {"train": write(tmp_path / "set")}, {"freeze": "all", "size": 64 if head == {} else 32}
    run = qp.finetune(task=task, init=coca, data=data, head=head, image=image, train={"steps": 2}, out=tmp_path / "run")
    weights = [loaded.image_tower.backbone.blocks[0].mlp.fc1.weight for loaded in (model, qp.load(run))]
    assert torch.equal(*weights)


def test_zero_shot_and_the_export_that_it_lacks(coca, images, tmp_path):
    with pytest.raises(qp.UserError, match="another architecture"):
        qp.export(coca, "open_clip", tmp_path / "open_clip")
    assert qp.predict(coca, images[0], labels=["white", "grey"])[0]["label"] in ("white", "grey")


def test_questions_are_answered_from_the_image(coca, trained, scenes, images, cli, tmp_path):
    for split, count, seed in (("train", 200, 0), ("val", 60, 1)):
        rows = ["Image;Question;Answer"]
        for number, scene in enumerate(random_scenes(count, seed, (32, 32), most_things=1)):
            image = scenes / split / f"{number:05}.png"
            rows += [f"{image};on\xa0;{scene.background.title() if number % 2 else scene.background}"]
            rows += [f"{image};a;{scene.things[0].colour}"]
        (tmp_path / f"{split}.csv").write_text("\n".join([*rows, *[f"{images[0]};on;never seen"] * seed]))
    settings = {"task": "vqa", "data": {split: tmp_path / f"{split}.csv" for split in ("train", "val")}}
    run = qp.finetune(init=coca, **settings, train={"lr": 2e-3, "batch_size": 16}, out=tmp_path / "run")
    assert 0.75 < qp.evaluate(run, tmp_path / "val.csv")["accuracy"] < 1  # from the question alone, 0.23
    answer = json.loads(cli("predict", run.path, images[0], "--question", "on", "--json")[1])[0]["answer"]
    assert answer == random_scenes(1, 1, (32, 32), most_things=1)[0].background
    assert "--question" in cli("predict", run.path, images[0])[2]
    with pytest.raises(qp.UserError, match="coca"):
        qp.finetune(init=trained, **settings, out=tmp_path / "other")
