import json
import subprocess
import sys

import pytest
import yaml

import queuepretrain as qp
from queuepretrain.config.loader import preset_names, to_yaml


@pytest.mark.parametrize("name", preset_names())
def test_each_preset_parses_and_survives_a_round_trip(name, tmp_path):
    config = qp.pretrain_config(name)
    (tmp_path / "c.yaml").write_text(to_yaml(config))
    assert qp.pretrain_config(tmp_path / "c.yaml") == config


def test_yaml_scalars_take_the_schemas_type(tmp_path):
    text = "\ufeffpreset: micro\r\nout: 007\r\nqueue:\r\ntrain: {lr: 1e-4, steps: 010}\r\n"
    text += "text.options.layer_norm_eps: 1e-6"
    (tmp_path / "c.yaml").write_text(text)
    config = qp.pretrain_config(tmp_path / "c.yaml")
    assert (config.out.name, config.train.lr, config.train.steps, config.train.epochs) == ("007", 1e-4, 10, None)
    assert config.text.options["layer_norm_eps"] == 1e-6
    assert config.image.options == {"depth": 4}


def test_another_model_drops_the_presets_options():
    assert qp.pretrain_config("micro", image={"model": "resnet18"}).image.options == {}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["micro", "queue.sise=4"], "did you mean queue.size?"),
        (["micro", "batch_size=4"], "did you mean train.batch_size?"),
        (["micro", "qeue.size=4"], "did you mean queue.size?"),
        (["micro", "queue.size=-1"], "queue.size=-1: Input should be greater"),
        (["micro", "queue.size=99999999999"], "less than or equal to 4194304"),
        (["micro", "queue.method=moco"], "'corrected', 'plain' or 'momentum'"),
        (["micro", "train.lr=nan"], "finite"),
        (["micro", "train.batch_size=1"], "at least 2"),
        (["micro", "train.steps=1", "train.epochs=1"], "not both"),
        (["micro", "seeds=3"], "seeds is not a setting"),
        (["mikro"], "deit_roberta, micro, tiny"),
        (["micro", "out=x"], "data.train and out are required"),
        (["micro", "out=x", "data.train=absent.csv"], "absent.csv does not exist"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(cli, words, message):
    code, out, err = cli("pretrain", *words)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_key_set_twice_is_refused(tmp_path):
    (tmp_path / "c.yaml").write_text("train:\n  lr: 0.1\ntrain:\n  steps: 5\n")
    with pytest.raises(qp.UserError, match="'train' is set twice"):
        qp.pretrain_config(tmp_path / "c.yaml")


def test_print_config_shows_what_follows_from_the_data(cli, scenes):
    _, out, _ = cli("pretrain", "micro", "--print-config", f"data.train={scenes / 'train.csv'}", "data.holdout=0")
    config = yaml.safe_load(out)
    assert (config["train"]["steps"], config["queue"]["size"]) == (25, 32)


@pytest.mark.parametrize("words", [["--help"], ["pretrain", "micro", "nonsense=1"], ["sweep", "micro", "nonsense=1"]])
def test_help_and_config_errors_do_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "queuepretrain", *words]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "queuepretrain.cli" in imports
    assert "torch" not in imports


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
ALIAS_CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("out: " + "[" * 100_000, "nested more than 32"),
        ("".join(" " * level + "a:\n" for level in range(600)), "nested more than 32"),
        ("? image.options" + ".a" * 5000 + "\n: 1", "nested more than 32"),
        (f"image.options.a: '{'[' * 5000}'", "nested more than 32"),
        (ALIAS_CHAIN, "nested more than 32"),
        (ALIAS_BOMB, "aliases repeat more than"),
        (f"image.options.a: {json.dumps(ALIAS_BOMB)}", "aliases repeat more than"),
        ("image: &a {options: *a}", "inside the value"),
    ],
    ids=["brackets", "indents", "dots", "quoted", "chain", "bomb", "quoted bomb", "cycle"],
)
def test_yaml_that_would_exhaust_the_machine_is_a_short_refusal(cli, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    code, _, err = cli("pretrain", tmp_path / "c.yaml")
    assert (code, message in err, len(err) < 400) == (2, True, True)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_deep_settings_from_python_are_refused(wrap):
    value = 1
    for _ in range(5000):
        value = wrap(value)
    with pytest.raises(qp.UserError, match="nested more than 32"):
        qp.pretrain_config("micro", image={"options": {"a": value}})


def test_an_ordinary_alias_works(tmp_path):
    (tmp_path / "c.yaml").write_text("image: &tower {lr: 0.5}\ntext: *tower\n")
    assert qp.pretrain_config(tmp_path / "c.yaml").text.lr == 0.5
