"""Runs the services of docker-compose.yml as local processes, with settings that are small enough for a test."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import httpx
from local_stack import DASHBOARD_PORT, LocalStack, free_port_excluding
from runs import QUICK, ROOT

from capcritic.services.cluster import secret_files

_PORT_VARIABLES = ("DASHBOARD_PORT", "ENDPOINT_PORT", "PROMETHEUS_PORT", "GRAFANA_PORT")


@contextmanager
def running_stack(
    folder: Path, scenes: Path, train_args: str = f"--recipe {QUICK}", **variables: str
) -> Iterator[LocalStack]:
    """Runs the services on free ports for the length of the block. `variables` are those of the compose file."""
    assigned_ports: list[int] = []
    for name in _PORT_VARIABLES:
        port = free_port_excluding(assigned_ports)
        assigned_ports.append(port)
        variables[name] = str(port)
    variables["DATA"] = str(scenes.parent)
    variables["TRAIN_ARGS"] = f"--device cpu {train_args}"

    with closing(LocalStack(ROOT / "docker-compose.yml", folder, os.environ | variables)) as stack:
        stack.up()
        yield stack


def read_secret(stack: LocalStack, name: str) -> str:
    """Returns one of the secrets that the stack generated, such as "ray" or "api"."""
    return secret_files.read(name, stack.folder / "secrets")


def list_live_actors(stack: LocalStack) -> list[dict[str, Any]]:
    """Returns the Ray dashboard's records of the actors that are alive."""
    headers = {"Authorization": f"Bearer {read_secret(stack, 'ray')}"}
    response = httpx.get(f"{stack.url(DASHBOARD_PORT)}/logical/actors", headers=headers, timeout=60)
    actors = response.json()["data"]["actors"]
    return [actor for actor in actors.values() if actor["state"] == "ALIVE"]
