"""Runs several learners, which Ray Train starts and restarts. Import this module only once Ray's guards are set."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext, redirect_stderr
from pathlib import Path
from threading import Event, Thread
from typing import Any

import ray
import torch
from ray import train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

from capcritic.common.actors import ROLE_LABEL, SERVING_ROLES
from capcritic.common.actors.placement import Placement
from capcritic.common.batching import run_in_daemon_thread
from capcritic.common.console import say
from capcritic.common.errors import CapcriticError, StorageError
from capcritic.common.hosts import is_loopback
from capcritic.embedder.devices import prepare_gpu
from capcritic.learner.training.data_parallel import DataParallel
from capcritic.learner.training.interrupts import deferred_interrupts
from capcritic.learner.training.learner_group import LearnerGroup
from capcritic.services.cluster.addresses import network_interfaces_by_address
from capcritic.services.cluster.relay import RelayStream, start_relay

LearnerFunction = Callable[[LearnerGroup, torch.device], None]
"""The function that each learner runs. It gets the group of learners, and its own device."""

_MAX_RESTARTS = 5
_POLL_SECONDS = 0.2
# After Ctrl-C, the learners have this long to finish their step and save it.
_STOP_TIMEOUT_SECONDS = 60
# The other learners wait this long before they report an error, so that rank 0's last messages come before it.
_ERROR_DELAY_SECONDS = 2


class _TorchConfigWithoutRendezvous(TorchConfig):
    """A Ray Train configuration that does not set up torch's process group, which `_init_process_group` does instead.

    Ray Train's own rendezvous listens on every interface, and needs no token.
    """

    class _Backend(Backend):
        share_cuda_visible_devices = True

    @property
    def backend_cls(self) -> type[Backend]:
        return self._Backend


def run_learners(work: LearnerFunction, placement: Placement, run: Path, threads: int | None) -> None:
    """Runs `work` in each learner, and returns when all have finished.

    If a learner dies, all of them start again from the last checkpoint. The learners on a node share `threads` threads,
    or by default the node's cores.
    """
    scratch = run.absolute() / ".learners"
    relay = start_relay()
    working_folder = Path.cwd()
    # Unpickling opens the data, whose paths may be relative. So a learner unpickles the work itself, after it has
    # changed folder.
    pickled_work = ray.cloudpickle.dumps(work)

    trainer = TorchTrainer(
        lambda: _learner_main(pickled_work, relay, working_folder=working_folder, scratch=scratch, threads=threads),
        torch_config=_TorchConfigWithoutRendezvous(),
        scaling_config=ScalingConfig(
            num_workers=placement.count or 1,
            use_gpu=bool(placement.gpus_per_actor()),
            resources_per_worker={"CPU": 1},
            label_selector={ROLE_LABEL: f"!in({','.join(SERVING_ROLES)})"},
        ),
        run_config=RunConfig(  # type: ignore[arg-type]  # Ray annotates this argument with the class of Train v1.
            name=f"capcritic-{run.absolute().name}",
            storage_path=str(scratch),
            failure_config=FailureConfig(max_failures=_MAX_RESTARTS, controller_failure_limit=_MAX_RESTARTS),
        ),
    )
    try:
        _wait_for_learners(run_in_daemon_thread(trainer.fit), relay)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _wait_for_learners(training: Future[Any], relay: Any) -> None:
    """Prints the learners' messages, raises their errors and passes Ctrl-C on to them, until training ends."""
    stop_deadline = None
    with deferred_interrupts() as interrupted:
        while stop_deadline is None or time.monotonic() < stop_deadline:
            has_ended = training.done()  # This is read first, so that no last message is missed.
            for message in ray.get(relay.collect.remote(interrupted.is_set())):
                if isinstance(message, KeyboardInterrupt):
                    # All the learners are stopping. If Ray were shut down while the thread of `trainer.fit` still
                    # used it, Ray would end this process with status 1.
                    wait([training], timeout=_STOP_TIMEOUT_SECONDS)
                if isinstance(message, BaseException):
                    raise message
                sys.stderr.write(message)

            if has_ended:
                error = training.exception()
                if error:
                    raise CapcriticError(f"The learners failed {_MAX_RESTARTS + 1} times. The last time: {error}")
                return

            if interrupted.is_set() and stop_deadline is None:
                stop_deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
            time.sleep(_POLL_SECONDS)


def _learner_main(pickled_work: bytes, relay: Any, *, working_folder: Path, scratch: Path, threads: int | None) -> None:
    """Runs in each learner's process. It sets the process up, and then does the work."""
    context = train.get_context()
    is_rank_zero = context.get_world_rank() == 0
    device = get_device()
    stop = Event()
    try:
        if not scratch.exists():
            raise StorageError(f"The learner on {ray.util.get_node_ip_address()} cannot see {scratch.parent}.")
        if working_folder.exists():
            os.chdir(working_folder)

        node_threads = threads or _count_node_cpus()
        torch.set_num_threads(max(node_threads // context.get_local_world_size(), 1))
        if ray.get_gpu_ids():
            # If torch cannot use the GPU, Ray Train has silently chosen the CPU. Asking for CUDA makes that an error.
            prepare_gpu(device if device.type == "cuda" else torch.device("cuda"))
        _init_process_group(scratch, device)

        if is_rank_zero:
            Thread(target=_watch_for_stop, args=(relay, stop), daemon=True).start()
        with redirect_stderr(RelayStream(relay)) if is_rank_zero else nullcontext():
            say(f"{context.get_world_size()} learner(s) have started, on {device.type}.")
            work = ray.cloudpickle.loads(pickled_work)
            work(DataParallel(stop), device)
    except (CapcriticError, KeyboardInterrupt) as error:
        # A restart would not help, so the error goes to the command, and Ray Train sees no failure.
        if not is_rank_zero:
            time.sleep(_ERROR_DELAY_SECONDS)
        relay.post.remote(error)

    # The relay handles one caller's calls in order, so once this returns, all that was posted has arrived.
    ray.get(relay.should_stop.remote())


def _init_process_group(scratch: Path, device: torch.device) -> None:
    """Sets up torch's default process group, with a rendezvous through a file in the run's folder."""
    address = ray.util.get_node_ip_address()
    interface = network_interfaces_by_address().get(address)
    if interface:  # Otherwise gloo would look the machine's name up, and listen wherever that leads.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if is_loopback(address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    context = train.get_context()
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    # The name is new at each start, so that restarted learners do not read the file of the last attempt.
    store_name = broadcast_from_rank_zero(uuid.uuid4().hex if rank == 0 else None)
    store = torch.distributed.FileStore(str(scratch / store_name), world_size)

    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def _count_node_cpus() -> int:
    """Returns the number of CPUs that Ray has on this learner's node."""
    node_id = ray.get_runtime_context().get_node_id()
    return next(int(node["Resources"]["CPU"]) for node in ray.nodes() if node["NodeID"] == node_id)


def _watch_for_stop(relay: Any, stop: Event) -> None:
    """Polls the relay, and sets `stop` once the command has been interrupted."""
    while not ray.get(relay.should_stop.remote()):
        time.sleep(_POLL_SECONDS)
    stop.set()
