"""Runs one node of a Ray cluster at a given IP address, with the same guards as a private local Ray."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from capcritic.common.actors import ROLE_LABEL, Role
from capcritic.common.errors import RewardError, SettingError
from capcritic.services.cluster.guarded_ray import GUARD_VARIABLES, prepare_private_home
from capcritic.services.cluster.ray_deadlines import START_TIMEOUT_SECONDS, patient_variables
from capcritic.services.cluster.ray_janitor import temporary_ray_folder

# Enough to hold a reference set of COCO's size twice, as the hinge reward needs. Only the part in use takes memory.
DEFAULT_OBJECT_STORE_MIB = 1536
_STOP_TIMEOUT_SECONDS = 10
_LOG_TAIL_LINES = 12
_LOG_ROTATION_VARIABLES = {"RAY_ROTATION_MAX_BYTES": str(20 * 2**20), "RAY_ROTATION_BACKUP_COUNT": "2"}
# Port 0 means any free port, which lets several nodes share a machine.
_FREE_PORT_FLAGS = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")
# The log monitor takes 40 MiB to forward what actors print, and capcritic never shows that.
_NO_LOG_MONITOR_FLAG = "--include-log-monitor=false"


@dataclass(frozen=True)
class NodeOptions:
    """The role of a node, and the resources that it offers to the cluster."""

    role: Role
    cpus: int | None = None
    """The number of CPUs to offer, or None for all that the machine has."""
    gpus: int | None = None
    """The number of GPUs to offer, or None for all that the machine has."""
    object_store_mib: int = DEFAULT_OBJECT_STORE_MIB
    ray_flags: Sequence[str] = ()
    """Further flags for `ray start`."""


@dataclass(frozen=True)
class RunningNode:
    """The `ray start` process of a node, and the file that its output goes to."""

    process: subprocess.Popen[bytes]
    log_path: Path

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def log_tail(self) -> str:
        """Returns the last lines of the node's output, for an error message."""
        lines = self.log_path.read_text(errors="replace").strip().splitlines()
        return "\n".join(lines[-_LOG_TAIL_LINES:])


@contextmanager
def run_ray_node(options: NodeOptions, address: str, cluster_flags: Sequence[str]) -> Iterator[RunningNode]:
    """Runs a node at `address` for the length of the block.

    `cluster_flags` are the flags for `ray start` that make the node a head, or that name the head to join.
    """
    auth_variables = _auth_variables()
    with temporary_ray_folder() as folder:
        command = _start_command(options, address, cluster_flags, folder)
        variables = _LOG_ROTATION_VARIABLES | os.environ | patient_variables()
        variables |= GUARD_VARIABLES | auth_variables | prepare_private_home(folder)
        variables.pop("RAY_ADDRESS", None)

        log_path = Path(folder) / "start.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, start_new_session=True
            )
        try:
            node = RunningNode(process, log_path)
            _wait_until_started(node, folder)
            yield node
        finally:
            _stop_node(process)


def _start_command(options: NodeOptions, address: str, cluster_flags: Sequence[str], folder: str) -> list[str]:
    script = Path(__file__).with_name("ray_start.py")
    command = [sys.executable, "-P", str(script), address, *cluster_flags]
    command.append(f"--temp-dir={folder}")
    command.append(f"--labels={ROLE_LABEL}={options.role}")
    command.append(f"--object-store-memory={options.object_store_mib * 2**20}")
    if options.cpus is not None:
        command.append(f"--num-cpus={options.cpus}")
    if options.gpus is not None:
        command.append(f"--num-gpus={options.gpus}")
    command.extend(_FREE_PORT_FLAGS)
    command.append(_NO_LOG_MONITOR_FLAG)
    # The user's flags come last, so that they replace any of those above.
    command.extend(options.ray_flags)
    return command


def _wait_until_started(node: RunningNode, folder: str) -> None:
    """Waits for the file that Ray writes once a node is up. Raises `RewardError` if the node exits or is too slow."""
    ready_file = Path(folder) / "ray_current_cluster"
    give_up_at = time.monotonic() + START_TIMEOUT_SECONDS
    while not ready_file.exists():
        if node.has_exited() or time.monotonic() > give_up_at:
            raise RewardError(f"The Ray node did not start:\n{node.log_tail()}")
        time.sleep(0.1)


def _stop_node(process: subprocess.Popen[bytes]) -> None:
    """Asks the node to shut down by closing its standard input, and then kills what is left of its process group."""
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=_STOP_TIMEOUT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _auth_variables() -> dict[str, str]:
    """Returns the environment variables that give a node the cluster's token. Raises `SettingError` if there is none.

    This applies Ray's own rules for finding the token. Ray cannot find the token itself, because the node gets a
    different home folder.
    """
    mode = os.environ.get("RAY_AUTH_MODE", "token")
    default_token_path = Path.home() / ".ray" / "auth_token"
    if mode.lower() != "token" or os.environ.get("RAY_AUTH_TOKEN"):
        return {"RAY_AUTH_MODE": mode}

    token_path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or default_token_path)
    if not token_path.is_file():
        raise SettingError(
            f"A Ray port runs any code that it is sent, so a cluster needs a token, and {token_path} holds none. Run "
            "`capcritic secrets DIR` once, and set CAPCRITIC_SECRETS=DIR on every node. For a cluster that has a "
            "token already, set RAY_AUTH_TOKEN."
        )
    return {"RAY_AUTH_MODE": mode, "RAY_AUTH_TOKEN_PATH": str(token_path.absolute())}
