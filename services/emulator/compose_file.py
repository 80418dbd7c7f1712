"""Reads docker-compose.yml. Only the part of the Compose format that the file uses is supported."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

# A variable such as ${NAME}, ${NAME:-default} or ${NAME:+alternative}, with no other variable nested in it.
_INNERMOST_VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?P<colon>:?)(?P<operator>[-+]?)(?P<operand>[^{}]*)\}")
_PLACEHOLDER = re.compile(r"\0(?P<index>\d+)\0")


@dataclass(frozen=True)
class ComposeService:
    """One service of a compose file."""

    command: list[str]
    """The entry point and its arguments, or an empty list if the service runs its image's default command."""
    environment: dict[str, str]
    """The variables that the file gives a value. Those that it only passes on are left out."""
    health_check: list[str]
    """The command that checks the service's health, or an empty list if it has none."""
    mounts: dict[str, str]
    """A map from a path in the container to a volume's name or a path on the host."""
    ports: dict[int, int | None]
    """A map from a port in the container to the port that it is published on, or to None if it is not published."""
    depends_on: list[str]
    replicas: int


def read_services(path: Path, variables: Mapping[str, str]) -> dict[str, ComposeService]:
    """Returns the services of a compose file by name, with the given environment variables filled in."""
    document = yaml.safe_load(path.read_bytes())
    services = _interpolate(document["services"], variables)
    return {name: _parse_service(fields) for name, fields in services.items()}


def _parse_service(fields: dict[str, Any]) -> ComposeService:
    entry_point = fields.get("entrypoint", "")
    command = fields.get("command", "")
    return ComposeService(
        command=shlex.split(f"{entry_point} {command}"),
        environment={name: value for name, value in fields.get("environment", {}).items() if value is not None},
        health_check=_parse_health_check(fields),
        mounts=_parse_mounts(fields),
        ports=_parse_ports(fields),
        depends_on=list(fields.get("depends_on", {})),
        replicas=int(fields.get("deploy", {}).get("replicas", 1)),
    )


def _parse_health_check(fields: dict[str, Any]) -> list[str]:
    kind, *command = fields.get("healthcheck", {}).get("test", ["NONE"])
    if kind == "CMD-SHELL":
        return ["sh", "-c", *command]
    return command


def _parse_mounts(fields: dict[str, Any]) -> dict[str, str]:
    mounts = {}
    for volume in fields["volumes"]:
        source, target, *_options = volume.split(":")
        mounts[target] = source
    return mounts


def _parse_ports(fields: dict[str, Any]) -> dict[int, int | None]:
    ports: dict[int, int | None] = {}
    for container_port in fields.get("expose", []):
        ports[int(container_port)] = None
    for mapping in fields.get("ports", []):
        _host, published_port, container_port = mapping.split(":")
        ports[int(container_port)] = int(published_port)
    return ports


def _interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    """Fills in the variables in every string of a YAML value."""
    if isinstance(value, dict):
        return {key: _interpolate(child, variables) for key, child in value.items()}
    if isinstance(value, list):
        return [_interpolate(child, variables) for child in value]
    if isinstance(value, str):
        return _interpolate_string(value, variables)
    return value


def _interpolate_string(text: str, variables: Mapping[str, str]) -> str:
    # Placeholders stand for the values until the end, so that a "$" or a brace in a value is not read as a variable.
    literals: list[str] = []

    def add_placeholder(literal: str) -> str:
        literals.append(literal)
        return f"\0{len(literals) - 1}\0"

    def expand(variable: re.Match[str]) -> str:
        name = variable["name"]
        # With a colon, an empty variable counts as not set.
        is_set = bool(variables.get(name)) if variable["colon"] else name in variables
        if variable["operator"] == "+":
            return variable["operand"] if is_set else ""
        if is_set:
            return add_placeholder(variables[name])
        return variable["operand"]

    text = text.replace("$$", add_placeholder("$"))
    while _INNERMOST_VARIABLE.search(text):
        text = _INNERMOST_VARIABLE.sub(expand, text)
    return _PLACEHOLDER.sub(lambda placeholder: literals[int(placeholder["index"])], text)
