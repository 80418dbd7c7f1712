"""A cluster's secrets, as a folder with one file for each."""

import os
import secrets
from pathlib import Path
from urllib.parse import quote, urlsplit

from capcritic.common.errors import SettingError
from capcritic.common.files import draft_of, require_replaceable, writing

VARIABLE = "CAPCRITIC_SECRETS"
FILES = {"ray": "ray-token", "api": "api-key", "redis": "redis-password", "grafana": "grafana-password"}


def generate(folder: Path) -> list[str]:
    """Those that exist are kept, since stored data and running nodes depend on them. Gives the new ones' names."""
    missing = [name for name in FILES.values() if not (folder / name).exists()]
    require_replaceable(folder / "redis.conf", rb"\Arequirepass .*\n\Z")
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in missing:
            _write(folder / name, secrets.token_hex(32))
        # So that the password is on no command line.
        _write(folder / "redis.conf", f"requirepass {read('redis', folder)}\n")
    return missing


def read(secret: str, folder: Path) -> str:
    try:
        value = (folder / FILES[secret]).read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise SettingError(f"Cannot read {folder / FILES[secret]} ({error}). Run `capcritic secrets`.") from error
    if not value:
        raise SettingError(f"{folder / FILES[secret]} is empty. Delete it, and run `capcritic secrets`.")
    return value


def use_secrets() -> None:
    """Ray's token and the API key, unless their own variables are set."""
    if folder := os.environ.get(VARIABLE):
        if not os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ.setdefault("RAY_AUTH_TOKEN", read("ray", Path(folder)))
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        if (Path(folder) / FILES["api"]).exists():
            os.environ.setdefault("CAPCRITIC_API_KEY", read("api", Path(folder)))


def with_redis_password(url: str | None) -> str | None:
    folder = os.environ.get(VARIABLE)
    if not (url and folder and url.startswith(("redis://", "rediss://"))) or "@" in urlsplit(url).netloc:
        return url
    return url.replace("://", f"://:{quote(read('redis', Path(folder)), safe='')}@", 1)


def _write(path: Path, text: str) -> None:
    # The group may read: Redis, Prometheus and Grafana run as other users.
    with os.fdopen(os.open(draft_of(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o640), "w") as file:
        file.write(text)
    draft_of(path).replace(path)
