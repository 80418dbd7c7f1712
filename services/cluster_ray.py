"""Joining a Ray cluster that the user named, from one of its nodes, and contacting nothing else."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from capcritic.common.errors import RewardError, SettingError
from capcritic.common.hosts import is_loopback
from capcritic.services.local_ray import environment

_CONNECT_SECONDS = 5


@contextmanager
def cluster_ray(address: str, cpus: int) -> Iterator[None]:
    """`cpus` must be free there. Ray takes the cluster's token from its own environment variables."""
    own_address = _own_address_towards(address)
    guards = {"RAY_USAGE_STATS_ENABLED": "0"}
    if is_loopback(own_address):
        guards["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with environment(guards):
        import ray  # Only now: it reads the guards as it is imported.

        try:
            try:
                # Told its own address, Ray need not find it by a route to a public DNS server.
                ray.init(address, _node_ip_address=own_address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:  # Ray raises plain Exception for some failures.
                raise RewardError(f"Cannot join the Ray cluster at {address}: {error}") from error
            if (free := ray.available_resources().get("CPU", 0)) < cpus:
                raise SettingError(f"The actors need {cpus} CPU(s), and the cluster at {address} has {free:g} free.")
            yield
        finally:
            ray.shutdown()


def _own_address_towards(address: str) -> str:
    """This also fails at once if nothing is there, where Ray would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as connection:
            return connection.getsockname()[0]
    except ValueError:
        raise SettingError(f"--ray takes the head node's HOST:PORT, or `local`, not '{address}'.") from None
    except OSError as error:
        raise RewardError(f"Cannot reach the Ray cluster at {address}: {error}") from error
