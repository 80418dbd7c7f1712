"""Runs nodes and commands in a cluster, and restarts them after the head node has been lost.

Ray ends every process that was connected to a lost head. So the supervising process never connects to Ray itself.
"""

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
from capcritic.services.cluster.addresses import (
    find_local_node,
    is_reachable,
    local_address_for,
    require_reachable,
    resolve_head,
)
from capcritic.services.cluster.guarded_ray import Cluster
from capcritic.services.cluster.health import write_heartbeat
from capcritic.services.cluster.node import NodeOptions, RunningNode, run_ray_node

# The environment variable that tells a command that it is the supervised child, and which cluster it is in.
_CHILD_VARIABLE = "_CAPCRITIC_CLUSTER"
_PROBE_INTERVAL_SECONDS = 0.5
# How long to wait for a lost head to come back, and after that for the other nodes to rejoin it.
_HEAD_RESTART_TIMEOUT_SECONDS = 600
_NODE_REJOIN_TIMEOUT_SECONDS = 120
# The time for a learner to finish its step and write a checkpoint. Its actors outlive the head by about a minute.
_GRACE_PERIOD_SECONDS = 20
# By shell convention, a process that is ended by signal N has the exit status 128 + N.
_SIGNAL_STATUS_OFFSET = 128


def run_head(options: NodeOptions, host: str, port: int, dashboard_port: int) -> None:
    """Runs a head node until it is interrupted. Raises `RewardError` if the node dies."""
    address = _resolve_local_host(host)
    _require_port_free(address, port)
    _require_port_free(address, dashboard_port)

    head = f"{address}:{port}"
    flags = [
        "--head",
        "--include-dashboard=true",
        f"--port={port}",
        f"--dashboard-host={address}",
        f"--dashboard-port={dashboard_port}",
    ]
    with _stop_on_interrupt(), run_ray_node(options, address, flags) as node:
        say(f"The head is at {head}, and its dashboard at http://{address}:{dashboard_port}.")
        _monitor_cluster(head, node)
        raise RewardError(f"The head has died:\n{node.log_tail()}")


def run_worker(options: NodeOptions, head: str, host: str | None) -> None:
    """Runs a worker node until it is interrupted, and rejoins the cluster whenever the head restarts."""

    def run_until_lost(is_rejoining: bool) -> None:
        address = _resolve_local_host(host) if host else local_address_for(head)
        with run_ray_node(options, address, [f"--address={head}"]) as node:
            say(f"Joined {head} from {address}, with the role {options.role}.")
            _monitor_cluster(head, node)

    require_reachable(head)
    with _stop_on_interrupt():
        _run_with_reconnects(head, run_until_lost)


@contextmanager
def node_in_cluster(address: str, for_learners: bool) -> Iterator[tuple[Cluster, RunningNode | None]]:
    """Makes sure that this machine has a node in the cluster, for the length of the block.

    Yields the cluster and the node that was started, or None if a node was running already. A new node offers the
    machine's CPUs and GPUs only if `for_learners` is true.
    """
    head = resolve_head(address)
    local_address = local_address_for(head)
    existing_node_address = find_local_node(head)
    if existing_node_address:
        yield Cluster(head, existing_node_address), None
        return

    say(f"Joining {head} as a node, from {local_address}.")
    options = NodeOptions("learner") if for_learners else NodeOptions("learner", cpus=0, gpus=0)
    with run_ray_node(options, local_address, [f"--address={head}"]) as node:
        yield Cluster(head, local_address), node


def join_cluster_under_supervisor(address: str, for_learners: bool) -> Cluster:
    """Joins the cluster, and runs the current command line again in a supervised child process.

    This function returns only in the child. The parent restarts the child whenever the cluster is lost and comes back,
    and exits with the child's status.
    """
    from_parent = os.environ.pop(_CHILD_VARIABLE, None)
    if from_parent:
        parent_pipe, cluster_fields = json.loads(from_parent)
        Thread(target=_exit_when_parent_dies, args=(parent_pipe,), daemon=True).start()
        return Cluster(**cluster_fields)

    head = resolve_head(address)
    require_reachable(head)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def run_until_lost(is_rejoining: bool) -> None:
        patience_seconds = _NODE_REJOIN_TIMEOUT_SECONDS if is_rejoining else 0
        with node_in_cluster(head, for_learners) as (cluster, node):
            _supervise_child(replace(cluster, resource_wait_seconds=patience_seconds), node)

    _run_with_reconnects(head, run_until_lost)
    raise AssertionError("The parent process ends only by exiting or by raising.")


def _run_with_reconnects(head: str, run_until_lost: Callable[[bool], None]) -> None:
    """Calls `run_until_lost(is_rejoining)`, which returns when the cluster is lost, again and again."""
    run_until_lost(False)
    while True:
        minutes = _HEAD_RESTART_TIMEOUT_SECONDS // 60
        say(f"Lost the cluster at {head}. Waiting up to {minutes} minutes to join it again.")
        _rejoin(head, run_until_lost)


def _rejoin(head: str, run_until_lost: Callable[[bool], None]) -> None:
    """Waits for the head to come back, and then runs until it is lost again. Raises `RewardError` on a timeout."""
    give_up_at = time.monotonic() + _HEAD_RESTART_TIMEOUT_SECONDS
    while True:
        try:
            require_reachable(head)
            run_until_lost(True)
            return
        except RewardError:  # The head is down, or not yet ready for nodes.
            if time.monotonic() > give_up_at:
                raise
            time.sleep(1)


def _supervise_child(cluster: Cluster, node: RunningNode | None) -> None:
    """Runs the command in a child process. Returns if it should be restarted, or else exits with its status."""
    # Nothing is written to this pipe. The child sees it close if this process dies, even by SIGKILL.
    read_end, write_end = os.pipe()
    variables = os.environ | {_CHILD_VARIABLE: json.dumps([read_end, asdict(cluster)])}
    command = [sys.executable, "-P", "-m", "capcritic", *sys.argv[1:]]
    # The child has its own session, so that it gets each signal only once, forwarded from this process.
    child = subprocess.Popen(command, env=variables, pass_fds=[read_end], start_new_session=True)

    try:
        with _forward_signals(child) as forwarded_signals:
            cluster_is_lost = _monitor_cluster(cluster.head, node, child)

            was_still_running = child.poll() is None
            if was_still_running:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_PERIOD_SECONDS)

            is_unfinished = was_still_running or child.returncode != 0
            should_restart = cluster_is_lost and is_unfinished and not forwarded_signals
            if not should_restart:
                sys.exit(_exit_status(child.returncode))
    finally:
        child.kill()
        child.wait()
        os.close(read_end)
        os.close(write_end)


def _exit_status(return_code: int | None) -> int:
    """Converts a child's return code to a shell's exit status. A child that still runs counts as interrupted."""
    if return_code is None:
        return _SIGNAL_STATUS_OFFSET + signal.SIGINT
    if return_code < 0:
        signal_number = -return_code
        return _SIGNAL_STATUS_OFFSET + signal_number
    return return_code


def _monitor_cluster(head: str, node: RunningNode | None, child: subprocess.Popen[bytes] | None = None) -> bool:
    """Writes heartbeats until the cluster is lost or the child exits, and returns whether the cluster is lost."""
    while True:
        # The child is polled before the head, so that an exit caused by losing the head is not taken for a normal exit.
        child_has_exited = child is not None and child.poll() is not None
        if not is_reachable(head) or (node is not None and node.has_exited()):
            return True
        if child_has_exited:
            return False

        write_heartbeat()
        time.sleep(_PROBE_INTERVAL_SECONDS)


def _exit_when_parent_dies(parent_pipe: int) -> None:
    os.read(parent_pipe, 1)
    os._exit(1)


@contextmanager
def _forward_signals(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Forwards SIGINT and SIGTERM to the child during the block. Yields a list that collects the forwarded signals."""
    forwarded_signals: list[int] = []

    def forward(signal_number: int, frame: FrameType | None) -> None:
        forwarded_signals.append(signal_number)
        child.send_signal(signal_number)

    previous_handlers = {}
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[signal_number] = signal.signal(signal_number, forward)
    try:
        yield forwarded_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def _stop_on_interrupt() -> Iterator[None]:
    """Ends the block without an error on Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield
    say("Stopped.")


def _resolve_local_host(host: str) -> str:
    """Returns the IPv4 address for a value of `--host`. Raises `SettingError` unless it belongs to this machine."""
    try:
        address = socket.gethostbyname(host)
        if address == "0.0.0.0":
            raise OSError("other nodes need one address to reach it at")
        socket.create_server((address, 0)).close()
    except (OSError, UnicodeError) as error:
        raise SettingError(f"--host must be a name or IPv4 address of this machine, not '{host}': {error}") from error
    return address


def _require_port_free(address: str, port: int) -> None:
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        raise SettingError(f"Cannot listen on {address}:{port}: {error.strerror}") from error
