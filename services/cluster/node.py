"""One node of a cluster, with the guards of a local Ray and an address of its own."""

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
from capcritic.services.cluster.guarded_ray import GUARDS, private_home
from capcritic.services.cluster.ray_janitor import ray_folder

# Holds a reference set of COCO's size twice, as the hinge reward needs. Only what is used takes memory.
OBJECT_STORE_MIB = 1536
_START_SECONDS, _STOP_SECONDS = 180, 10
_LINES_SHOWN = 12
_SMALL_LOGS = {"RAY_ROTATION_MAX_BYTES": str(20 * 2**20), "RAY_ROTATION_BACKUP_COUNT": "2"}


@dataclass(frozen=True)
class NodeOptions:
    role: Role
    cpus: int | None = None
    gpus: int | None = None
    """None: all that the machine has."""
    object_store_mib: int = OBJECT_STORE_MIB
    ray_flags: Sequence[str] = ()


@dataclass(frozen=True)
class RunningNode:
    process: subprocess.Popen[bytes]
    output: Path

    def last_words(self) -> str:
        return "\n".join(self.output.read_text(errors="replace").strip().splitlines()[-_LINES_SHOWN:])


@contextmanager
def ray_node(options: NodeOptions, address: str, flags: Sequence[str]) -> Iterator[RunningNode]:
    """`flags` say whether it is the head, or which one it joins."""
    token = token_variables()
    with ray_folder() as folder:
        sizes = {"--num-cpus": options.cpus, "--num-gpus": options.gpus}
        command = [
            *(sys.executable, "-P", str(Path(__file__).with_name("ray_start.py")), address, *flags),
            f"--temp-dir={folder}",
            f"--labels={ROLE_LABEL}={options.role}",
            f"--object-store-memory={options.object_store_mib * 2**20}",
            *(f"{flag}={count}" for flag, count in sizes.items() if count is not None),
            # Any free ports, so that nodes can share a machine.
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *options.ray_flags,
        ]
        variables = _SMALL_LOGS | os.environ | GUARDS | token | private_home(folder)
        variables.pop("RAY_ADDRESS", None)
        output = Path(folder) / "start.log"
        with output.open("wb") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, start_new_session=True
            )
        try:
            node, end = RunningNode(process, output), time.monotonic() + _START_SECONDS
            while not (Path(folder) / "ray_current_cluster").exists():
                if process.poll() is not None or time.monotonic() > end:
                    raise RewardError(f"The Ray node did not start:\n{node.last_words()}")
                time.sleep(0.1)
            yield node
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def token_variables() -> dict[str, str]:
    """Ray's own rules for finding the token, applied before its home is changed."""
    mode, at_home = os.environ.get("RAY_AUTH_MODE", "token"), Path.home() / ".ray" / "auth_token"
    if mode.lower() != "token" or os.environ.get("RAY_AUTH_TOKEN"):
        return {"RAY_AUTH_MODE": mode}
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or at_home)
    if not path.is_file():
        raise SettingError(
            f"A Ray port runs any code that it is sent, so a cluster needs a token, and {path} holds none. Run "
            "`capcritic secrets DIR` once, and set CAPCRITIC_SECRETS=DIR on every node. For a cluster that has a "
            "token already, set RAY_AUTH_TOKEN."
        )
    return {"RAY_AUTH_MODE": mode, "RAY_AUTH_TOKEN_PATH": str(path.absolute())}
