"""Reading docker-compose.yml: the part of the Compose format that it uses."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

_INNERMOST_VARIABLE = re.compile(r"\$\{(\w+)(:?)([-+]?)([^{}]*)\}")


@dataclass(frozen=True)
class ComposeService:
    command: list[str]
    """Empty where the image's own is run."""
    environment: dict[str, str]
    health_check: list[str]
    mounts: dict[str, str]
    """By path in the container: a volume's name, or a path on the host."""
    ports: dict[int, int | None]
    """By port in the container: the one that it is published on."""
    waits_for: list[str]
    replicas: int


def read_services(path: Path, variables: Mapping[str, str]) -> dict[str, ComposeService]:
    services = _interpolated(yaml.safe_load(path.read_bytes())["services"], variables)
    return {name: _service(fields) for name, fields in services.items()}


def _service(fields: dict[str, Any]) -> ComposeService:
    kind, *check = fields.get("healthcheck", {}).get("test", ["NONE"])
    published = (port.split(":") for port in fields.get("ports", []))
    ports: dict[int, int | None] = dict.fromkeys(map(int, fields.get("expose", [])))
    return ComposeService(
        command=shlex.split(f"{fields.get('entrypoint', '')} {fields.get('command', '')}"),
        environment=fields.get("environment", {}),
        health_check=["sh", "-c", *check] if kind == "CMD-SHELL" else check,
        mounts={target: source for source, target, *_ in (each.split(":") for each in fields["volumes"])},
        ports=ports | {int(inside): int(outside) for _, outside, inside in published},
        waits_for=list(fields.get("depends_on", {})),
        replicas=int(fields.get("deploy", {}).get("replicas", 1)),
    )


def _interpolated(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _interpolated(each, variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_interpolated(each, variables) for each in value]
    if not isinstance(value, str):
        return value
    held = ["$"]  # Values stand apart until the end, so that braces in them are not read as variables.

    def replace(match: re.Match[str]) -> str:
        name, colon, operator, text = match.groups()
        is_set = bool(variables.get(name)) if colon else name in variables
        if operator == "+":
            return text if is_set else ""
        if not is_set:
            return text
        held.append(variables[name])
        return f"\0{len(held) - 1}\0"

    text, count = value.replace("$$", "\x000\x00"), 1
    while count:
        text, count = _INNERMOST_VARIABLE.subn(replace, text)
    return re.sub(r"\0(\d+)\0", lambda match: held[int(match[1])], text)
