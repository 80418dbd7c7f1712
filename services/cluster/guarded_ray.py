"""Starting a private Ray or joining the user's cluster, so that Ray contacts nothing that the user did not name."""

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

GUARDS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head that `ray start` starts would still report that reporting is off. This is no URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Otherwise a process that is not told its address finds it by opening a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def require_no_other_ray() -> None:
    """A process can be in one Ray only, and ending ours would end the caller's."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        raise SettingError('This process has started Ray already. Call ray.shutdown() first, or give backend="inline".')


def private_home(folder: str) -> dict[str, str]:
    """The variables that give Ray's processes `folder` as their home."""
    # Without this file in its home, Ray asks cloud metadata addresses which cloud it is on.
    (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}\n")
    # They keep that home, so they are told where the user's caches and packages really are.
    caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {"HOME": folder, "XDG_CACHE_HOME": caches, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _guarded_import() -> Any:
    """Ray reads some of the guards as it is imported, so they must be in the environment by now."""
    import ray

    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # A notebook may have imported it without them.
    return ray


# Ray reads its token once per process, so a second local Ray must use the same one.
_TOKEN = secrets.token_hex(32)
_MIN_OBJECT_STORE_BYTES = 128 * 2**20


@contextmanager
def local_ray(cpus: int, shared_bytes: int, gpus: int = 0) -> Iterator[None]:
    """A Ray on loopback, behind a token, for the length of the block. Its object store has room for `shared_bytes`."""
    with needs_extra("train"):
        from capcritic.services.cluster.ray_janitor import ray_folder

    require_no_other_ray()
    guards = GUARDS | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        # An embedding server uses the learner's device, under the same number.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    with environment(guards), ray_folder() as folder:
        ray = _guarded_import()
        try:
            with environment(private_home(folder)):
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
                except Exception as error:  # Ray raises plain Exception when one of its processes fails to start.
                    raise RewardError(f"Ray did not start: {error}\n--rewards inline trains without it.") from error
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


@dataclass(frozen=True)
class Cluster:
    head: str
    node_address: str
    """Of the cluster's node on this machine."""
    patience_seconds: float = 0
    """How long to wait for room: after the head has restarted, the other nodes are still coming back."""


@contextmanager
def cluster_ray(cluster: Cluster) -> Iterator[None]:
    """Ray takes the cluster's token from its own environment variables."""
    require_no_other_ray()
    with environment(GUARDS):
        ray = _guarded_import()
        try:
            try:
                quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
                ray.init(cluster.head, _node_ip_address=cluster.node_address, **quiet)
            except Exception as error:  # Ray raises plain Exception for some failures.
                raise RewardError(f"Cannot join the Ray cluster at {cluster.head}: {error}") from error
            yield
        finally:
            ray.shutdown()
