"""Generates and reads a cluster's secrets, which are kept in a folder with one file for each."""

import os
import secrets
from pathlib import Path
from urllib.parse import quote, urlsplit

from capcritic.common.errors import SettingError
from capcritic.common.files import reporting_write_errors, require_replaceable, temporary_path_for

SECRETS_FOLDER_VARIABLE = "CAPCRITIC_SECRETS"
"""The environment variable that names the secrets folder."""

FILE_NAMES = {"ray": "ray-token", "api": "api-key", "redis": "redis-password", "grafana": "grafana-password"}
"""The name of each secret's file."""

# The group may read, because Redis, Prometheus and Grafana run as other users.
_FILE_MODE = 0o640


def generate(folder: Path) -> list[str]:
    """Creates the secrets that the folder lacks, and returns the names of the new files.

    Existing secrets are kept, since stored data and running nodes depend on them.
    """
    missing_files = [name for name in FILE_NAMES.values() if not (folder / name).exists()]
    redis_config = folder / "redis.conf"
    require_replaceable(redis_config, rb"\Arequirepass .*\n\Z")

    with reporting_write_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in missing_files:
            _write_private_file(folder / name, secrets.token_hex(32))

        # Redis gets its password from a configuration file, so that the password appears on no command line.
        redis_password = read("redis", folder)
        _write_private_file(redis_config, f"requirepass {redis_password}\n")
    return missing_files


def read(secret: str, folder: Path) -> str:
    """Returns the value of a secret, named by a key of `FILE_NAMES`.

    Raises `SettingError` if the secret has no value.
    """
    path = folder / FILE_NAMES[secret]
    try:
        value = path.read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise SettingError(f"Cannot read {path} ({error}). Run `capcritic secrets`.") from error
    if not value:
        raise SettingError(f"{path} is empty. Delete it, and run `capcritic secrets`.")
    return value


def load_secrets_into_environment() -> None:
    """Copies Ray's token and the API key from the secrets folder into the environment, unless they are set there."""
    folder_name = os.environ.get(SECRETS_FOLDER_VARIABLE)
    if not folder_name:
        return
    folder = Path(folder_name)

    if not os.environ.get("RAY_AUTH_TOKEN_PATH"):
        os.environ.setdefault("RAY_AUTH_TOKEN", read("ray", folder))
    os.environ.setdefault("RAY_AUTH_MODE", "token")

    if (folder / FILE_NAMES["api"]).exists():
        os.environ.setdefault("CAPCRITIC_API_KEY", read("api", folder))


def with_redis_password(url: str | None) -> str | None:
    """Adds the password from the secrets folder to a Redis URL without credentials. Other values are unchanged."""
    folder_name = os.environ.get(SECRETS_FOLDER_VARIABLE)
    if not url or not folder_name:
        return url
    if not url.startswith(("redis://", "rediss://")) or "@" in urlsplit(url).netloc:
        return url

    password = quote(read("redis", Path(folder_name)), safe="")
    return url.replace("://", f"://:{password}@", 1)


def _write_private_file(path: Path, text: str) -> None:
    """Writes a file atomically, so that only its owner and group can ever read it."""
    temporary_path = temporary_path_for(path)
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, _FILE_MODE)
    with os.fdopen(descriptor, "w") as file:
        file.write(text)
    temporary_path.replace(path)
