"""Starts a private Ray or joins the user's cluster, with guards that keep Ray from contacting any other address."""

import logging
import os
import secrets
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capcritic.common.errors import RewardError, SettingError, needs_extra
from capcritic.services.cluster.ray_deadlines import patient_variables, without_waiting_for_agents

GUARD_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head started by `ray start` would still report that reporting is off. This is not a URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Without this, a process that is not given its own address finds it by opening a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
"""The environment variables that stop Ray from contacting addresses that the user did not name."""

# Ray reads its token once per process, so a second local Ray must use the same token.
_LOCAL_AUTH_TOKEN = secrets.token_hex(32)
_MIN_OBJECT_STORE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster that has a node on this machine."""

    head: str
    """The HOST:PORT of the head node."""
    node_address: str
    """The IP address of the cluster's node on this machine."""
    resource_wait_seconds: float = 0
    """How long to wait for resources. After the head has restarted, the other nodes need time to rejoin."""


@contextmanager
def local_ray(cpus: int, shared_bytes: int, gpus: int = 0, shares_gpus: bool = True) -> Iterator[None]:
    """Runs a private Ray for the length of the block. It listens only on loopback, and requires a token.

    `shared_bytes` is the size of the data that the object store must have room for. With `shares_gpus`, every actor
    sees all the GPUs, under the numbers that they have in this process. Otherwise it sees only those that it asks for.
    """
    with needs_extra("train"):
        from capcritic.services.cluster.ray_janitor import temporary_ray_folder

    _require_ray_not_running()
    variables = GUARD_VARIABLES | patient_variables() | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _LOCAL_AUTH_TOKEN}
    if shares_gpus:
        variables["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    with _override_environment(variables), temporary_ray_folder() as folder:
        ray = _import_guarded_ray()
        try:
            with _override_environment(prepare_private_home(folder)), without_waiting_for_agents():
                _init_local_ray(ray, folder, cpus=cpus, gpus=gpus, shared_bytes=shared_bytes)
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


@contextmanager
def cluster_ray(cluster: Cluster) -> Iterator[None]:
    """Connects to a cluster for the length of the block. Ray reads the token from its usual environment variables."""
    _require_ray_not_running()
    with _override_environment(GUARD_VARIABLES):
        ray = _import_guarded_ray()
        try:
            _connect_to_cluster(ray, cluster)
            yield
        finally:
            ray.shutdown()


def prepare_private_home(folder: str) -> dict[str, str]:
    """Prepares `folder` as the home folder of Ray's processes, and returns the environment variables that select it."""
    # Without this file in its home, Ray asks cloud metadata addresses which cloud it is on.
    (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}\n")

    # Actors inherit that home, so they need the real locations of the user's caches and packages.
    cache_home = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {"HOME": folder, "XDG_CACHE_HOME": cache_home, "PYTHONUSERBASE": site.getuserbase()}


def _init_local_ray(ray: Any, folder: str, *, cpus: int, gpus: int, shared_bytes: int) -> None:
    try:
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=_MIN_OBJECT_STORE_BYTES + 2 * shared_bytes,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
    except Exception as error:  # Ray raises a plain Exception when one of its processes fails to start.
        raise RewardError(f"Ray did not start: {error}\n--rewards inline trains without it.") from error


def _connect_to_cluster(ray: Any, cluster: Cluster) -> None:
    try:
        ray.init(cluster.head, _node_ip_address=cluster.node_address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises a plain Exception for some failures.
        raise RewardError(f"Cannot join the Ray cluster at {cluster.head}: {error}") from error


def _require_ray_not_running() -> None:
    """Raises `SettingError` if this process is connected to Ray already.

    A process can have only one connection, so shutting down capcritic's Ray would also end the caller's connection.
    """
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        raise SettingError('This process has started Ray already. Call ray.shutdown() first, or give backend="inline".')


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block, and then restores them."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def _import_guarded_ray() -> Any:
    """Imports and returns `ray`. Set `GUARD_VARIABLES` first, since Ray reads some of them as it is imported."""
    import ray

    # A notebook may have imported Ray before the variables were set.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    return ray
