"""From a hub name to a folder in the Hugging Face cache."""

import logging
import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from queuepretrain.errors import UserError
from queuepretrain.models.published.source import read_json

log = logging.getLogger(__name__)

PROBE_SECONDS = 5
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
VOCABULARIES = ("spiece.model", "vocab.json", "merges.txt")  # fetched only where there is no tokenizer.json
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
# For each layout: the file that marks it, its weights, and its other files. Nothing else is downloaded.
LAYOUTS = (
    ("model.json", "model.safetensors", (*TOKENIZER, "tokenizing.json", "README.md")),
    ("open_clip_config.json", "open_clip_model.safetensors", TOKENIZER),
    ("config.json", "model.safetensors", (*TOKENIZER, *PROCESSOR)),
)


def hub_name(name: str) -> str | None:
    """`name` if it reads as owner/model and cannot be meant as a path: `runs/typo` is one, where `runs` exists."""
    if name.startswith("hf-hub:"):
        return name.removeprefix("hf-hub:")
    is_shaped_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return name if is_shaped_so and not Path(name).parent.exists() else None


def hub_folder(name: str) -> Path:
    """A whole copy in the cache is used as it is, so a run that resumes gets the weights that it began with."""
    from huggingface_hub import errors

    try:
        return _cached(name) or _downloaded(name)
    except errors.GatedRepoError:
        reason = "its hub repository is gated: accept its terms there, and set HF_TOKEN"
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        reason = "there is no such folder, and no such model on the hub"
    except UserError:
        raise
    except Exception as error:  # the hub client and its transport raise a dozen unrelated types
        reason = f"there is no such folder, and the hub did not give it ({str(error).partition(chr(10))[0][:200]})"
    raise UserError(f"cannot load {name}: {reason}")


def hub_file(name: str, file: str) -> Path | None:
    """None if the repository lacks it, or if it is not cached and the hub is out of reach."""
    from huggingface_hub import try_to_load_from_cache

    try:
        known = try_to_load_from_cache(name, file)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
        return _fetch(name, file)
    except Exception:  # whoever then asks for the model itself says why it cannot be had
        return None


def tokenizer_folder(name: str) -> Path:
    """Of a folder or a hub repository that another model names for its tokenizer."""
    if Path(name).is_dir():
        return Path(name)
    found = [hub_file(name, file) for file in TOKENIZER]
    if found[0] is None:
        raise UserError(f"the model's tokenizer is {name}, whose tokenizer.json is neither cached nor on the hub")
    return found[0].parent


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for marker, weights, _ in LAYOUTS:
        found = try_to_load_from_cache(name, marker)
        if isinstance(found, str):
            folder = Path(found).parent
            if _has_others(name, folder / marker) and all(
                (folder / f).is_file() for f in _weight_files(folder, weights)
            ):
                return folder
    return None


def _has_others(name: str, marker: Path) -> bool:
    """Another program may have fetched only some of the files. The cache may also note those that do not exist."""
    from huggingface_hub import try_to_load_from_cache

    def is_settled(*files: str) -> bool:
        return any(try_to_load_from_cache(name, file) is not None for file in files)

    config, has_tokenizer = read_json(marker), is_settled("tokenizer.json", *VOCABULARIES)
    match marker.name:
        case "model.json":
            return has_tokenizer or not config.get("text")
        case "open_clip_config.json":
            return has_tokenizer or not config.get("model_cfg", config)["text_cfg"].get("hf_tokenizer_name")
    return is_settled(*PROCESSOR) and (has_tokenizer or config.get("model_type") not in ("clip", "siglip"))


def _downloaded(name: str) -> Path:
    has_marker = False
    for marker, weights, others in LAYOUTS:
        found = _fetch(name, marker)
        if found is None:
            continue
        has_marker = True
        log.info("fetching %s from the hub", name)
        fetched = {file: _fetch(name, file) for file in others}
        for file in () if fetched["tokenizer.json"] else VOCABULARIES:
            _fetch(name, file)
        if _fetch(name, weights) or _fetch(name, weights + ".index.json"):
            for shard in _weight_files(found.parent, weights):
                _fetch(name, shard)
            return found.parent
    lacks = "safetensors weights, and pickled ones can run code" if has_marker else "model that loads here"
    raise UserError(f"cannot load {name}: there is no such folder, and the hub has under that name no {lacks}")


def _weight_files(folder: Path, weights: str) -> list[str]:
    index = folder / f"{weights}.index.json"
    return sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else [weights]


def _fetch(name: str, file: str) -> Path | None:
    """None if the repository lacks it. With no hub the probe fails at once, where a download would try for minutes."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        with suppress(errors.RemoteEntryNotFoundError):  # the download then notes it in the cache
            get_hf_file_metadata(hf_hub_url(name, file), timeout=PROBE_SECONDS)
        return Path(hf_hub_download(name, file))
    except errors.HfHubHTTPError as error:
        # A mirror answers a plain 404, without the header by which the hub says what is missing.
        if error.response.status_code != HTTPStatus.NOT_FOUND or isinstance(error, errors.RepositoryNotFoundError):
            raise
        return None
