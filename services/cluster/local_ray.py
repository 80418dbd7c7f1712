"""A private Ray on this machine: loopback only, behind a token, reporting to no one, and gone afterwards."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from capcritic.common.errors import RewardError
from capcritic.services.cluster.ray_guards import GUARDS, environment, private_home, require_no_other_ray
from capcritic.services.cluster.ray_janitor import ray_folder

# Ray reads its token once per process, so a second local Ray must use the same one.
_TOKEN = secrets.token_hex(32)
_MIN_OBJECT_STORE_BYTES = 128 * 2**20


@contextmanager
def local_ray(cpus: int, shared_bytes: int, gpus: int = 0) -> Iterator[None]:
    """Run Ray for the length of the block, with room in its object store for `shared_bytes`."""
    require_no_other_ray()
    guards = GUARDS | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        # An embedding server uses the learner's device, under the same number.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    with environment(guards), ray_folder() as folder:
        import ray  # Only now: it reads some of the guards as it is imported.

        # For a process that had imported it already.
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        try:
            with environment(private_home(folder)):
                try:
                    ray.init(
                        address="local",
                        num_cpus=cpus,
                        num_gpus=gpus,
                        object_store_memory=_MIN_OBJECT_STORE_BYTES + 2 * shared_bytes,
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        _temp_dir=folder,
                    )
                except Exception as error:  # Ray raises plain Exception when one of its processes fails to start.
                    raise RewardError(f"Ray did not start: {error}\n--rewards inline trains without it.") from error
            yield
        finally:
            ray.shutdown(wait_for_processes=True)
