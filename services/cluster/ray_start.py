"""Runs `ray start` at a given IP address, until standard input closes.

Usage: ray_start.py ADDRESS FLAGS...
"""

import os
import signal
import sys
from threading import Thread

from capcritic.services.cluster.ray_deadlines import without_waiting_for_agents


def _terminate_when_stdin_closes() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    # Ray's command line imports Ray Serve if it can, and with it pandas and FastAPI, which the node never uses.
    sys.modules["ray.serve"] = None  # type: ignore[assignment]

    from ray._private import ray_constants, services
    from ray.scripts import scripts

    _, address, *flags = sys.argv

    # Ray's only switch against looking up its own address also forbids joining a cluster. This process alone needs to
    # join without the look-up, so it allows clusters again and replaces the look-up.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda _=None: address

    # No flag turns off the head's Ray Client server, which would open one more port, with a fixed number.
    # Ray skips the server if it believes that a dependency is missing.
    vars(scripts)["get_ray_client_dependency_error"] = lambda: "not wanted"

    Thread(target=_terminate_when_stdin_closes, daemon=True).start()
    with without_waiting_for_agents():
        scripts.cli(["start", "--block", f"--node-ip-address={address}", *flags])
