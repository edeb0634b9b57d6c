import configparser
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from annotated_scenes import write_classes, write_coco, write_masks
from click_logs import write_log
from published_models import write_transformers_clip

import queuepretrain as qp
from queuepretrain.cli.main import split_settings
from queuepretrain.cli.parser import build_parser
from queuepretrain.commands.finetune import inits_in
from queuepretrain.config import loader
from queuepretrain.config.loader import parse_overrides, to_yaml

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("page", ["settings", "api"])
def test_the_generated_pages_are_current(script, page):
    assert script(f"tools/write_{page}.py") == (ROOT / f"docs/reference/{page}.md").read_text()


def test_mypy_sees_real_types_in_the_readmes_code(tmp_path):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    (tmp_path / "readme.py").write_text(f"{code}reveal_type((model, scores, qp.pretrain()))\nmodel.encode_texts(3)\n")
    report = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "readme.py"], cwd=ROOT, capture_output=True, text=True
    ).stdout
    assert re.search(r"tuple\[\S*LoadedModel, \S*Tensor, \S*Run\]", report), report
    assert re.findall(r"readme.py:\d+: error: .*\[(.*)\]$", report, re.M) == ["arg-type"]


def test_every_package_is_installed_and_no_folder_is_crowded():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    folders = [path.parent for path in (ROOT / "queuepretrain").rglob("__init__.py")]
    found = {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    assert set(settings["options"]["packages"].split()) == found | {"queuepretrain.presets"}
    assert [folder.name for folder in folders if len(list(folder.glob("[!_]*.py"))) > 12] == []


def test_every_documented_command_parses_and_every_link_resolves():
    commands = [line for page in PAGES for line in re.findall(r"^queuepretrain (.*)", page.read_text(), re.M)]
    assert len(commands) > 10
    for words, settings in (split_settings(shlex.split(command, comments=True)) for command in commands):
        arguments = build_parser().parse_args(words)
        if settings and words[0] != "submit":
            check = qp.finetune_config if words[0] == "finetune" else qp.pretrain_config
            given = parse_overrides(settings)
            for start in [{"init": init} for init in inits_in(given.get("init"))] or [{}]:
                check(*filter(None, [getattr(arguments, "preset", None)]), **given | start)
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.fixture
def readers_folder(small, scenes, tmp_path, monkeypatch):
    """The files that the docs name, with every preset standing for small towers on two steps."""
    settings, read = {key: small[key] for key in small if not key.startswith("data.")}, loader.read_settings

    def shrunk(source):
        if source not in loader.preset_names():
            return read(source)
        if source == "adapt":
            return loader.merge(read(source), {"init": str(tmp_path / "clip"), "train.steps": 2})
        objective = {"objective": "coca" if "coca" in source else "clicks" if "clicks" in source else "contrastive"}
        return loader.merge(read("micro"), settings | objective | {"train.steps": 2})

    write_transformers_clip(tmp_path / "clip")
    monkeypatch.setattr(loader, "read_settings", shrunk)
    monkeypatch.setattr("queuepretrain.commands.finetune.MIN_DEFAULT_STEPS", 1)
    monkeypatch.chdir(shutil.copytree(scenes, tmp_path / "work"))
    shutil.copy("train.csv", "pairs.csv")
    shutil.copy("val/00000.png", "cat.jpg")
    shutil.copytree("val", "photos")
    write_coco(Path(), 4).rename("train.json")
    write_log(scenes, Path("log.csv"), words=True)


def test_the_readmes_commands_and_code_run(readers_folder, cli):
    text = (ROOT / "README.md").read_text()
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^queuepretrain (.*)", text, re.M)]
    assert len(commands) >= 8
    for words in commands:
        code, _, errors = cli(*words)
        assert code == 0, (words, errors)
    names = {}
    exec(*re.findall(r"```python\n(.*?)```", text, re.S), names)
    assert names["scores"].shape == (1, 2)


def test_the_contributing_pages_files_exist_and_its_loss_trains(small, tmp_path):
    text, names = (ROOT / "CONTRIBUTING.md").read_text(), {}
    paths = re.findall(r"`([\w.]+/[\w./]*)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "queuepretrain" / path).exists())] == []
    exec(*re.findall(r"```python\n(.*?)```", text, re.S), names)
    settings = small | {"train.steps": 40, "train.log_every": 10}
    run = qp.pretrain("micro", loss=names["HardestNegative"](), **settings, out=tmp_path)
    gaps = [line["train/gap"] for line in run.history() if "train/gap" in line]
    assert gaps[-1] > gaps[0]


def test_the_own_loop_example_learns(script):
    assert float(script("examples/own_loop.py").split()[-1]) > 0.9


@pytest.mark.parametrize(("name", "shown"), [("own_trainer", "[1, 16]"), ("own_parts", "mean recall")])
def test_the_pretraining_examples(script, small, tmp_path, name, shown):
    (tmp_path / "c.yaml").write_text(to_yaml(qp.pretrain_config("micro", **small)))
    assert shown in script(f"examples/{name}.py", tmp_path / "c.yaml", small["data.train"], tmp_path / "model")


@pytest.mark.parametrize(
    ("task", "write", "shown"),
    [
        ("classification", write_classes, "accuracy"),
        ("detection", write_coco, "drawn"),
        ("segmentation", write_masks, "(64, 96)"),
    ],
)
def test_the_fine_tuning_examples(script, trained, tmp_path, monkeypatch, task, write, shown):
    monkeypatch.setattr("queuepretrain.commands.finetune.MIN_DEFAULT_STEPS", 1)
    train, val = write(tmp_path / "train", 4, 0), write(tmp_path / "val", 4, 0)
    photos = [shutil.copytree(tmp_path / "val/images", tmp_path / "photos")] if task == "detection" else []
    assert shown in script(f"examples/{task}.py", trained.path, train, val, *photos, tmp_path / "run")
