"""Health checks for containers, which have no curl and should not import Ray every few seconds."""

import os
import time
from pathlib import Path

from capcritic.common.errors import CapcriticError, SettingError
from capcritic.common.files import writing

_HEARTBEAT = "CAPCRITIC_HEARTBEAT"
_STALE_SECONDS = 10


def beat() -> None:
    """Called while this command's node and work are running, and the head answers."""
    if path := os.environ.get(_HEARTBEAT):
        with writing(Path(path)):
            Path(path).touch()


def require_heartbeat() -> None:
    if not (path := os.environ.get(_HEARTBEAT)):
        raise SettingError(f"Give a URL, or set {_HEARTBEAT} to the same file as for the command to check.")
    if not Path(path).exists() or time.time() - Path(path).stat().st_mtime > _STALE_SECONDS:
        raise CapcriticError(f"No command has been in a cluster in the last {_STALE_SECONDS} seconds, by {path}.")


def require_answer(url: str) -> None:
    import httpx

    try:
        answer = httpx.get(url, timeout=_STALE_SECONDS, trust_env=False)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise CapcriticError(f"{url} does not answer: {error}") from error
    if not answer.is_success:
        raise CapcriticError(f"{url} answers {answer.status_code}: {answer.text[:500]}")
