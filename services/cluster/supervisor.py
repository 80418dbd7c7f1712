"""Staying in a cluster. Ray ends every process of a head that is lost, so they are started again from outside it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from threading import Thread
from types import FrameType

from capcritic.common.console import say
from capcritic.common.errors import RewardError, SettingError
from capcritic.services.cluster.addresses import answers, head_named, node_on_this_machine, own_address_towards
from capcritic.services.cluster.guarded_ray import Cluster
from capcritic.services.cluster.health import beat
from capcritic.services.cluster.node import NodeOptions, RunningNode, ray_node

_JOINED = "_CAPCRITIC_CLUSTER"
_SECONDS_BETWEEN_PROBES = 0.5
_HEAD_RETURN_SECONDS, _NODES_RETURN_SECONDS = 600, 120
# For a learner to finish its step and write a checkpoint. Its actors outlive the head by about a minute.
_GRACE_SECONDS = 20


def run_head(options: NodeOptions, host: str, port: int, dashboard_port: int) -> None:
    address = _own_address_named(host)
    flags = [f"--port={port}", f"--dashboard-host={address}", f"--dashboard-port={dashboard_port}"]
    for each in (port, dashboard_port):
        _require_free(address, each)
    with _until_stopped(), ray_node(options, address, ["--head", "--include-dashboard=true", *flags]) as node:
        say(f"The head is at {address}:{port}, and its dashboard at http://{address}:{dashboard_port}.")
        _watch(f"{address}:{port}", node, lambda: False)
        raise RewardError(f"The head has died:\n{node.last_words()}")


def run_worker(options: NodeOptions, head: str, host: str | None) -> None:
    def once(rejoining: bool) -> None:
        address = _own_address_named(host) if host else own_address_towards(head)
        with ray_node(options, address, [f"--address={head}"]) as node:
            say(f"Joined {head} from {address}, with the role {options.role}.")
            _watch(head, node, lambda: False)

    own_address_towards(head)
    with _until_stopped():
        _across_restarts(head, once)


@contextmanager
def node_in_cluster(address: str, for_learners: bool) -> Iterator[tuple[Cluster, RunningNode | None]]:
    """If this machine has no node of the cluster, it starts one, which offers its cores and GPUs only to learners."""
    own_address = own_address_towards(head := head_named(address))
    if existing := node_on_this_machine(head):
        yield Cluster(head, existing), None
        return
    say(f"Joining {head} as a node, from {own_address}.")
    options = NodeOptions("learner") if for_learners else NodeOptions("learner", cpus=0, gpus=0)
    with ray_node(options, own_address, [f"--address={head}"]) as node:
        yield Cluster(head, own_address), node


def joined_cluster(address: str, for_learners: bool) -> Cluster:
    """Returns only in a child process that repeats this command. The parent supervises it, and exits as it does."""
    if inherited := os.environ.pop(_JOINED, None):
        lifeline, fields = json.loads(inherited)
        Thread(target=_exit_when_closed, args=(lifeline,), daemon=True).start()
        return Cluster(**fields)

    head = head_named(address)
    own_address_towards(head)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def once(rejoining: bool) -> None:
        with node_in_cluster(head, for_learners) as (cluster, node):
            _supervise(replace(cluster, patience_seconds=_NODES_RETURN_SECONDS * rejoining), node)

    _across_restarts(head, once)
    raise AssertionError("it ends by an exit or an error")


def _across_restarts(head: str, once: Callable[[bool], None]) -> None:
    once(False)
    while True:
        say(f"Lost the cluster at {head}. Waiting up to {_HEAD_RETURN_SECONDS // 60} minutes to join it again.")
        end = time.monotonic() + _HEAD_RETURN_SECONDS
        while True:
            try:
                own_address_towards(head)
                once(True)
                break
            except RewardError:  # The head is down, or not yet ready for nodes.
                if time.monotonic() > end:
                    raise
                time.sleep(1)


def _supervise(cluster: Cluster, node: RunningNode | None) -> None:
    """Returns if the cluster is lost, and exits if the command has ended."""
    lifeline, held = os.pipe()
    variables = os.environ | {_JOINED: json.dumps([lifeline, asdict(cluster)])}
    command = [sys.executable, "-P", "-m", "capcritic", *sys.argv[1:]]
    # In a session of its own, so that it gets each signal once, from here.
    child = subprocess.Popen(command, env=variables, pass_fds=[lifeline], start_new_session=True)
    try:
        with _forwarding_signals(child) as forwarded:
            lost = _watch(cluster.head, node, lambda: child.poll() is not None)
            by_us = child.poll() is None
            if by_us:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
            if forwarded or not (lost and (by_us or child.returncode)):
                status = 130 if child.returncode is None else child.returncode
                sys.exit(status if status >= 0 else 128 - status)
    finally:
        child.kill()
        child.wait()
        os.close(lifeline)
        os.close(held)


def _watch(head: str, node: RunningNode | None, ended: Callable[[], bool]) -> bool:
    """Until the work has ended or the cluster is lost. Says whether it is lost."""
    while True:
        has_ended = ended()
        if not answers(head) or (node and node.process.poll() is not None):
            return True
        if has_ended:
            return False
        beat()
        time.sleep(_SECONDS_BETWEEN_PROBES)


def _exit_when_closed(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


@contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    forwarded: list[int] = []

    def forward(number: int, frame: FrameType | None) -> None:
        forwarded.append(number)
        child.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield forwarded
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _until_stopped() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield
    say("Stopped.")


def _own_address_named(host: str) -> str:
    try:
        address = socket.gethostbyname(host)
        if address == "0.0.0.0":
            raise OSError("other nodes need one address to reach it at")
        socket.create_server((address, 0)).close()
    except (OSError, UnicodeError) as error:
        raise SettingError(f"--host must be a name or IPv4 address of this machine, not '{host}': {error}") from error
    return address


def _require_free(address: str, port: int) -> None:
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        raise SettingError(f"Cannot listen on {address}:{port}: {error.strerror}") from error
