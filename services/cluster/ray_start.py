"""`ray start` at an address that it is told, which ends when its input closes. Usage: ray_start.py ADDRESS FLAGS..."""

import os
import signal
import sys
from threading import Thread


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from ray._private import ray_constants, services
    from ray.scripts.scripts import cli

    _, address, *flags = sys.argv
    # Its one switch for not looking its address up also forbids joining a cluster. Only this process needs both.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda _=None: address
    Thread(target=_end_with_the_parent, daemon=True).start()
    cli(["start", "--block", f"--node-ip-address={address}", *flags])
