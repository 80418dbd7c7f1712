"""Health checks for containers, which have no curl and should not import Ray every few seconds."""

import os
import time
from pathlib import Path

from capcritic.common.errors import CapcriticError, SettingError
from capcritic.common.files import reporting_write_errors

_HEARTBEAT_VARIABLE = "CAPCRITIC_HEARTBEAT"
_MAX_HEARTBEAT_AGE_SECONDS = 10
_HTTP_TIMEOUT_SECONDS = 10


def write_heartbeat() -> None:
    """Touches the heartbeat file, if one is configured.

    A command calls this regularly while its node and its work are running and the head is reachable.
    """
    file_name = os.environ.get(_HEARTBEAT_VARIABLE)
    if not file_name:
        return

    path = Path(file_name)
    with reporting_write_errors(path):
        path.touch()


def require_heartbeat() -> None:
    """Raises `CapcriticError` unless the heartbeat file was touched recently."""
    file_name = os.environ.get(_HEARTBEAT_VARIABLE)
    if not file_name:
        raise SettingError(f"Give a URL, or set {_HEARTBEAT_VARIABLE} to the same file as for the command to check.")

    path = Path(file_name)
    if not path.exists() or time.time() - path.stat().st_mtime > _MAX_HEARTBEAT_AGE_SECONDS:
        raise CapcriticError(
            f"No command has been in a cluster in the last {_MAX_HEARTBEAT_AGE_SECONDS} seconds, "
            f"according to the heartbeat file {file_name}."
        )


def require_healthy_url(url: str) -> None:
    """Raises `CapcriticError` unless a GET request to the URL returns a 2xx status."""
    import httpx

    try:
        response = httpx.get(url, timeout=_HTTP_TIMEOUT_SECONDS, trust_env=False)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise CapcriticError(f"{url} does not answer: {error}") from error
    if not response.is_success:
        raise CapcriticError(f"{url} answers {response.status_code}: {response.text[:500]}")
