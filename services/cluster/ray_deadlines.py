"""Keeps Ray from giving up while it starts on a busy machine."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

START_TIMEOUT_SECONDS = 900
"""The time that a node, and each of its processes, has to start. On an idle machine, that takes a few seconds."""

_PATIENT_VARIABLES = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(START_TIMEOUT_SECONDS),
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(START_TIMEOUT_SECONDS),
    "RAY_agent_register_timeout_ms": str(START_TIMEOUT_SECONDS * 1000),
    "RAY_worker_register_timeout_seconds": str(START_TIMEOUT_SECONDS),
    # Ray lowers the priority of its actors so far that other work leaves them 3% of a core.
    "RAY_worker_niceness": "0",
}
# The parameters of a Ray node that hold the ports of its agents, which are the processes that report its metrics.
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")


def patient_variables() -> dict[str, str]:
    """Returns the environment variables that lengthen Ray's deadlines, except for any that the user has set."""
    return {name: value for name, value in _PATIENT_VARIABLES.items() if name not in os.environ}


@contextmanager
def without_waiting_for_agents() -> Iterator[None]:
    """Makes a Ray node that starts in this process during the block come up without waiting for its agents.

    Ray's agents choose their own ports, and the node dies if they have not told it of those in 15 seconds. No setting
    changes that deadline. So the ports are chosen here, and the node is told of them before it asks.
    """
    from ray._private.node import Node
    from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]

    start_raylet = Node.start_raylet

    def choose_ports_and_start_raylet(node: Any, *arguments: Any, **keywords: Any) -> None:
        parameters = node._ray_params
        for name in _AGENT_PORTS:
            if not getattr(parameters, name):
                setattr(parameters, name, reserve_port(node.node_ip_address))

        # The node gets the other ports on its command line, and this one only from a file.
        listen_port = parameters.dashboard_agent_listen_port
        persist_port(node.get_session_dir_path(), node.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, listen_port)
        start_raylet(node, *arguments, **keywords)

    Node.start_raylet = choose_ports_and_start_raylet  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        Node.start_raylet = start_raylet  # type: ignore[method-assign]


def reserve_port(address: str) -> int:
    """Returns a free port, which the system gives to no other socket for the next minute.

    A connection that the listening side closes first leaves its port in the TCP state TIME_WAIT. The system then passes
    the port over when it picks one, but a server that asks for it by number still gets it. After that minute, the
    port is merely unlikely to be picked, as one of some thousands.
    """
    with socket.create_server((address, 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((address, port)):
            accepted, _ = listener.accept()
            accepted.close()
    return port
