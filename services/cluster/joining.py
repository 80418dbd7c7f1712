"""Joining a Ray cluster that the user named, and contacting nothing else."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from capcritic.common.errors import RewardError
from capcritic.services.cluster.ray_guards import GUARDS, environment, require_no_other_ray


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
        import ray  # Only now: it reads the guards as it is imported.

        try:
            try:
                quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
                ray.init(cluster.head, _node_ip_address=cluster.node_address, **quiet)
            except Exception as error:  # Ray raises plain Exception for some failures.
                raise RewardError(f"Cannot join the Ray cluster at {cluster.head}: {error}") from error
            yield
        finally:
            ray.shutdown()
