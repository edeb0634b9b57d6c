"""Print the settings page from the schema: python tools/write_settings.py > docs/reference/settings.md"""

from collections.abc import Iterator

from pydantic import BaseModel

from queuepretrain.config.access import Access, access_of
from queuepretrain.config.finetuning import FinetuneConfig
from queuepretrain.config.loader import setting_fields
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.server.plans import MODELS, TOWER_OPTIONS

INTRODUCTION = """# Settings

Generated from the schema by `tools/write_settings.py`.

Give settings as `key=value` on the command line, as nested dicts or dotted keys in Python, or in a YAML file, which
can build on a preset with `preset: NAME`. `null` restores a derived default. `--print-config` shows the result.
A preset changes some of the defaults below: see [configs/](../../configs). Naming another tower model drops the
preset's `options` for that tower.

"Request" says whether a [server](../server.md#safety) takes the setting from a client.
"""
HEADER = "| Setting | Default | Meaning | Request |\n|---|---|---|---|"
IN_A_REQUEST = {Access.CLOSED: "", Access.OPEN: "yes", Access.UPLOADED: "within the upload"}


def rows(schema: type[BaseModel]) -> Iterator[str]:
    for key, field in setting_fields(schema).items():
        unset = field.is_required() or field.default in (None, {})
        default = "" if unset else f"`{str(field.default).lower() if field.annotation is bool else field.default}`"
        request = "limited" if key in MODELS + TOWER_OPTIONS else IN_A_REQUEST[access_of(field)]
        yield f"| `{key}` | {default} | {field.description} | {request} |"


if __name__ == "__main__":
    pretraining, finetuning = list(rows(PretrainConfig)), list(rows(FinetuneConfig))
    groups = {
        "Every run": [row for row in pretraining if row in finetuning],
        "pretrain and sweep": [row for row in pretraining if row not in finetuning],
        "finetune": [row for row in finetuning if row not in pretraining],
    }
    print(
        INTRODUCTION,
        *("\n".join([f"## {title}\n", HEADER, *group, ""]) for title, group in groups.items()),
        sep="\n",
        end="",
    )
