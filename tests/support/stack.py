"""docker-compose.yml's services as processes, sized for a test."""

import os
from contextlib import closing, contextmanager

import httpx
from local_stack import LocalStack
from runs import QUICK, ROOT
from servers import free_port

from capcritic.services.cluster import secret_files


@contextmanager
def running_stack(folder, scenes, train_args=f"--recipe {QUICK}", **variables):
    ports = {f"{name}_PORT": str(free_port()) for name in ("DASHBOARD", "ENDPOINT", "PROMETHEUS", "GRAFANA")}
    variables |= ports | {"DATA": str(scenes.parent), "TRAIN_ARGS": f"--device cpu {train_args}"}
    with closing(LocalStack(ROOT / "docker-compose.yml", folder, os.environ | variables)) as stack:
        stack.up()
        yield stack


def secret(stack, name):
    return secret_files.read(name, stack.folder / "secrets")


def actors(stack):
    """The living ones, as the dashboard has them."""
    headers = {"Authorization": f"Bearer {secret(stack, 'ray')}"}
    found = httpx.get(f"{stack.url(8265)}/logical/actors", headers=headers, timeout=60).json()["data"]["actors"]
    return [actor for actor in found.values() if actor["state"] == "ALIVE"]
