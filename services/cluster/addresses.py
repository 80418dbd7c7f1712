"""Where a cluster's head is, and where this machine stands in that cluster."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from capcritic.common.errors import RewardError, SettingError
from capcritic.common.hosts import is_loopback

_CONNECT_SECONDS = 5


def head_named(address: str) -> str:
    """`auto` is the cluster of this Ray job, or else the one that has a node on this machine."""
    if address.lower() != "auto":
        return address
    if ":" in (named := os.environ.get("RAY_ADDRESS", "")) and "/" not in named:
        return named
    if len(heads := {head for head, _ in _local_nodes()}) != 1:
        raise SettingError(f"--ray auto found {len(heads)} Ray clusters on this machine. Give the head's HOST:PORT.")
    return heads.pop()


def own_address_towards(head: str) -> str:
    """This also fails at once if nothing is there, where Ray would try for minutes."""
    try:
        with socket.create_connection(_host_and_port(head), _CONNECT_SECONDS) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        raise RewardError(f"Cannot reach the Ray cluster at {head}: {error}") from error


def answers(head: str) -> bool:
    try:
        return bool(own_address_towards(head))
    except RewardError:
        return False


def node_on_this_machine(head: str) -> str | None:
    """The address of a node of that cluster, if one runs here."""
    host, port = _host_and_port(head)
    hosts = set(interfaces()) if is_loopback(host) else {each[4][0] for each in socket.getaddrinfo(host, port)}
    for their_head, address in _local_nodes():
        if (theirs := _host_and_port(their_head))[1] == port and theirs[0] in (host, *hosts):
            return address
    return None


def interfaces() -> dict[str, str]:
    """This machine's addresses, each with the name of its interface."""
    return {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}


def _local_nodes() -> Iterator[tuple[str, str]]:
    """The head and the address of each. A process in another network namespace can be seen, but is elsewhere."""
    own = interfaces()
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error, KeyError):
            if process.info["name"] == "raylet":
                flags = dict(argument.partition("=")[::2] for argument in process.cmdline())
                if flags["--node_ip_address"] in own:
                    yield flags["--gcs-address"], flags["--node_ip_address"]


def _host_and_port(head: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{head}")
        if parts.hostname and parts.port and not parts.path and parts.hostname.encode("idna"):
            return parts.hostname, parts.port
    raise SettingError(f"A cluster is named by its head node's HOST:PORT, such as 10.0.0.1:6380, not '{head}'.")
