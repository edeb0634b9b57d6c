"""What `init` decides, and what may be set beside it."""

import pytest
import yaml

import queuepretrain as qp


@pytest.fixture
def bare(small):
    return {key: value for key, value in small.items() if key.startswith(("data.", "train."))}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"embed_dim": 64}, "has embed_dim=16"),
        ({"image.model": "resnet18"}, "has image.model=deit_tiny_distilled"),
        ({"text.model": "FacebookAI/xlm-roberta-base"}, "has text.model="),
        ({"image.options.depth": 6}, "has image.options.depth=2"),
        ({"text.options.num_hidden_layers": 5}, "has text.options.num_hidden_layers=2"),
        ({"image.options.drop_path_rate": 0.1}, "decides the architecture"),
    ],
)
def test_a_typed_setting_that_init_cannot_follow_is_refused(trained, typed, message):
    with pytest.raises(qp.UserError, match=message):
        qp.pretrain_config("tiny", init=trained, **typed)


def test_a_cocas_own_shape_cannot_be_changed(coca):
    assert qp.pretrain_config("coca", init=coca).caption.queries == 16
    with pytest.raises(qp.UserError, match=r"has caption\.queries=16"):
        qp.pretrain_config("coca", init=coca, caption={"queries": 4})


def test_the_settings_that_made_init_are_accepted(trained, small):
    assert qp.pretrain_config("micro", init=trained, **small).embed_dim == 16


def test_a_typed_length_applies_and_the_run_states_what_ran(trained, bare, tmp_path):
    run = qp.pretrain("deit_roberta", init=trained, **bare, text={"max_tokens": 5}, out=tmp_path)
    model = qp.load(run)
    assert len(model.tokenizer.encode(["a red circle at the top left on grey"])[0]) == 5
    stated = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (stated["embed_dim"], stated["image"]["size"], stated["text"]["max_tokens"]) == (16, 32, 5)
    assert (stated["image"]["model"], stated["image"]["options"]["depth"]) == ("deit_tiny_distilled_patch16_224", 2)
    assert stated["text"]["model"] == str(trained.path)
    assert "| Longest text | 5 tokens |" in (run.model / "README.md").read_text()
    assert qp.pretrain(run.path / "config.yaml") == run
    assert qp.pretrain_config("micro", init=run).text.max_tokens == 5
