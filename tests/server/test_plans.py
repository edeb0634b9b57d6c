"""Which settings a request may give, and what its job then runs with."""

import pytest
import yaml
from pydantic import Field

from queuepretrain.config.access import Access, Open, access_of
from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import setting_fields
from queuepretrain.config.pretraining import LossConfig, PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.server import plans
from queuepretrain.server.limits import Limits
from queuepretrain.server.serve import offered_settings
from queuepretrain.server.store import JobStore

# What the manual has promised to clients.
PROMISED = {
    "": "embed_dim objective task",
    "data.": "train val image_root image_column text_column label_column encoding max_skipped holdout classes "
    "ignore_index label_template",
    "data.sources.NAME.": "path weight image_column text_column label_column",
    "image.": "freeze lr size height width min_crop flip patch_drop frames pretrained",
    "text.": "freeze lr max_tokens dropout word_lr pretrained",
    "queue.": "size method alpha agreement momentum",
    "loss.": "kind temperature learn_temperature decoupled",
    "caption.": "weight contrastive_weight layers pooler queries vocabulary lr",
    "clicks.": "weight contrast co_click similar_click distance prior_showings min_showings queries",
    "head.": "pooler from_text lr",
    "train.": "batch_size steps epochs lr optimizer weight_decay warmup clip seed accelerator precision chunk_size "
    "checkpoint_activations validate_every checkpoint_every log_every memory_gb compile closed_form_pairs layer_decay",
}
FIELDS = [*setting_fields(PretrainConfig).items(), *setting_fields(FinetuneConfig).items()]


@pytest.fixture
def plan(tmp_path):
    def settings_for(settings, preset="micro"):
        request = plans.JobRequest(upload="0" * 16, preset="offered", settings=settings)
        presets = {"offered": offered_settings(preset)}
        return plans.settings_of(plans.plan_job(request, presets, JobStore(tmp_path), Limits()))

    return settings_for


def test_what_was_promised_stays_open():
    promised = {section + name for section, names in PROMISED.items() for name in names.split()}
    assert promised <= {key for key, _ in FIELDS}
    assert not [key for key, field in FIELDS if key in promised and access_of(field) is Access.CLOSED]


def test_no_path_is_open_to_any_value():
    paths = [(key, access_of(field)) for key, field in FIELDS if "Path" in str(field.annotation)]
    assert ("data.train", Access.UPLOADED) in paths
    assert not [key for key, access in paths if access is Access.OPEN]


def test_a_new_field_is_closed_until_it_is_marked(plan, monkeypatch):
    class Loss(LossConfig):
        margin: float = 0.0
        gamma: Open[float] = Field(default=0.0, ge=0)

    class Config(PretrainConfig):
        loss: Loss = Field(default_factory=Loss)

    monkeypatch.setattr(plans, "PretrainConfig", Config)
    assert plan({"loss": {"gamma": 2}})["loss.gamma"] == 2
    with pytest.raises(UserError, match=r"a request cannot set loss\.margin"):
        plan({"loss": {"margin": 2}})


@pytest.mark.parametrize("value", ["wandb", None, "null"])
@pytest.mark.parametrize(
    "key", ["own.loss", "own.augment", "train.logger", "train.devices", "data.workers", "data.cache_mb", "out"]
)
def test_closed_settings_cannot_be_set_or_cleared(plan, key, value):
    with pytest.raises(UserError, match=f"a request cannot set {key}"):
        plan({key: value})


def test_open_settings_reach_the_job(plan):
    given = {"clicks.contrast": 0.2, "data.val": None, "data.sources.more.path": "a/b.csv", "image.options.depth": 3}
    settings = plan(given, "clicks_micro")
    assert {key: settings[key] for key in given} == given | {"data.sources.more.path": "data/a/b.csv"}


def test_a_preset_may_start_from_a_published_model(plan, tmp_path):
    (preset := tmp_path / "ours.yaml").write_text(
        yaml.safe_dump({"preset": "micro", "init": "someone/clip", "text.max_tokens": 20})
    )
    settings = plan({}, preset)
    assert (settings["init"], settings["text.max_tokens"]) == ("someone/clip", "20")
    assert not {"image.model", "image.size", "embed_dim"} & settings.keys()
    assert plan({"task": "classification", "init": "someone/clip"}, preset)["init"] == "someone/clip"
    for other in ("someone/other", "random"):
        with pytest.raises(UserError, match="init must be"):
            plan({"init": other}, preset)


def test_a_teacher_is_one_on_offer_and_a_folder_goes_by_its_name(plan, tmp_path):
    (folder := tmp_path / "models/dino").mkdir(parents=True)
    (preset := tmp_path / "ours.yaml").write_text(yaml.safe_dump({"preset": "tiny", "teacher.model": str(folder)}))
    settings = plan({"teacher.model": "dino", "teacher.weight": 2}, preset)
    assert (settings["teacher.model"], settings["cache.folder"]) == (str(folder), "features")
    encoder = settings["image.model"]
    assert [plan({"task": "detection", "init": name}, preset)["init"] for name in ("dino", encoder)] == [
        str(folder),
        encoder,
    ]
    for key, other in [("teacher.model", "someone/clip"), ("teacher.model", str(tmp_path)), ("init", "dino")]:
        with pytest.raises(UserError, match=f"{key} must be"):
            plan({key: other}, preset)
