"""Finds the network addresses of a cluster's head node and of this machine."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from capcritic.common.errors import RewardError, SettingError
from capcritic.common.hosts import is_loopback

_CONNECT_TIMEOUT_SECONDS = 5


class _LocalNode(NamedTuple):
    """A Ray node that runs on this machine."""

    head: str
    """The HOST:PORT of the node's head."""
    address: str


def resolve_head(address: str) -> str:
    """Returns the head's HOST:PORT for a value of `--ray`.

    `auto` means the cluster of the current Ray job, or else the one cluster that has a node on this machine.
    """
    if address.lower() != "auto":
        return address

    job_address = os.environ.get("RAY_ADDRESS", "")
    is_host_and_port = ":" in job_address and "/" not in job_address
    if is_host_and_port:
        return job_address

    heads = {node.head for node in _local_nodes()}
    if len(heads) != 1:
        raise SettingError(f"--ray auto found {len(heads)} Ray clusters on this machine. Give the head's HOST:PORT.")
    return heads.pop()


def local_address_for(head: str) -> str:
    """Returns the IP address from which this machine connects to the head. Raises `RewardError` if it cannot."""
    try:
        with socket.create_connection(_parse_host_and_port(head), _CONNECT_TIMEOUT_SECONDS) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        raise RewardError(f"Cannot reach the Ray cluster at {head}: {error}") from error


def require_reachable(head: str) -> None:
    """Raises `RewardError` at once if nothing listens at the head's address. Ray itself would retry for minutes."""
    local_address_for(head)


def is_reachable(head: str) -> bool:
    """Returns whether the head accepts a TCP connection."""
    try:
        require_reachable(head)
    except RewardError:
        return False
    return True


def find_local_node(head: str) -> str | None:
    """Returns the IP address of a node of the head's cluster that runs on this machine, or None if there is none."""
    host, port = _parse_host_and_port(head)
    head_aliases = {host}
    if is_loopback(host):
        head_aliases.update(network_interfaces_by_address())
    else:
        for *_, socket_address in socket.getaddrinfo(host, port):
            head_aliases.add(str(socket_address[0]))

    for node in _local_nodes():
        node_head_host, node_head_port = _parse_host_and_port(node.head)
        if node_head_port == port and node_head_host in head_aliases:
            return node.address
    return None


def network_interfaces_by_address() -> dict[str, str]:
    """Returns a map from each address of this machine to the name of its network interface."""
    interface_by_address = {}
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            interface_by_address[entry.address] = interface
    return interface_by_address


def _local_nodes() -> Iterator[_LocalNode]:
    """Yields the Ray nodes on this machine, which it finds by the command lines of their raylet processes."""
    local_addresses = network_interfaces_by_address()
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error, KeyError):
            if process.info["name"] != "raylet":
                continue
            flags = _parse_flags(process.cmdline())
            address = flags["--node_ip_address"]
            # A process in another network namespace is visible here, but counts as being on another machine.
            if address in local_addresses:
                yield _LocalNode(head=flags["--gcs-address"], address=address)


def _parse_flags(command: list[str]) -> dict[str, str]:
    flags = {}
    for argument in command:
        name, _, value = argument.partition("=")
        flags[name] = value
    return flags


def _parse_host_and_port(head: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{head}")
        # Encoding raises a `ValueError` for a host name that a socket would not accept.
        if parts.hostname and parts.port and not parts.path and parts.hostname.encode("idna"):
            return parts.hostname, parts.port
    raise SettingError(f"A cluster is named by its head node's HOST:PORT, such as 10.0.0.1:6380, not '{head}'.")
