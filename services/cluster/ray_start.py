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
    from ray.scripts import scripts

    _, address, *flags = sys.argv
    # Its one switch for not looking its address up also forbids joining a cluster. Only this process needs both.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda _=None: address
    # The head's Ray Client server has no flag to turn it off. It would be one more port, and always the same one.
    vars(scripts)["get_ray_client_dependency_error"] = lambda: "not wanted"
    Thread(target=_end_with_the_parent, daemon=True).start()
    scripts.cli(["start", "--block", f"--node-ip-address={address}", *flags])
