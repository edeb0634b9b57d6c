"""Start the training server."""

import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from queuepretrain.client.connection import TOKEN_VARIABLE
from queuepretrain.config.loader import Settings, own_settings, parse_overrides, preset_names, read_settings, validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.errors import UserError
from queuepretrain.extras import require
from queuepretrain.runs.init_settings import follows_init
from queuepretrain.server.limits import Limits
from queuepretrain.server.plans import MODELS

log = logging.getLogger(__name__)

DEFAULT_PRESET = "deit_roberta"


def serve(
    port: int = 8000,
    host: str = "127.0.0.1",
    folder: str | os.PathLike[str] = "runs/server",
    presets: Sequence[str | os.PathLike[str]] | None = None,
    device: str = "cpu",
    limits: Mapping[str, Any] | Sequence[str] = (),
) -> None:
    """Until stopped. `device` is where finished models answer; on the CPU they take no memory from a GPU job."""
    uvicorn, _ = require("uvicorn", "server"), require("fastapi", "server")
    from queuepretrain.server.app import create_app

    checked = validate(Limits, dict(limits) if isinstance(limits, Mapping) else parse_overrides(limits))
    sources = presets or sorted(preset_names(), key=lambda name: name != DEFAULT_PRESET)
    offered = {Path(source).stem: offered_settings(source) for source in sources}
    root = Path(folder).expanduser().resolve()
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / "server.lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"another server is using {root}") from None
    with lock:
        if not (token := os.environ.get(TOKEN_VARIABLE)):
            token = _stored_token(root / "token")
            log.warning("clients need: export %s=%s", TOKEN_VARIABLE, token)
        log.warning("serving %s at http://%s:%d", root, host, port)
        app = create_app(root, token, offered, checked, device)
        uvicorn.run(app, host=host, port=port, log_level="warning", timeout_graceful_shutdown=5, timeout_keep_alive=60)


def offered_settings(source: str | os.PathLike[str]) -> Settings:
    """Jobs run in their own folders, so local models get absolute paths."""
    settings = read_settings(source)
    if settings.get("init"):  # it decides the towers, in place of the preset that the file builds on
        typed = own_settings(source)
        settings = {key: value for key, value in settings.items() if key in typed or not follows_init(key)}
    validate(PretrainConfig, settings)
    local = [key for key in MODELS if os.path.isdir(settings.get(key) or "")]
    return settings | {key: os.path.abspath(settings[key]) for key in local}


def _stored_token(path: Path) -> str:
    """Kept, so that waiting clients carry on after a restart."""
    if not (path.exists() and path.read_text()):
        path.touch(mode=0o600)
        path.write_text(secrets.token_urlsafe(24))
    return path.read_text().strip()
