"""Several learners, started and restarted by Ray Train. Import it only once Ray's guards are set."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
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
from capcritic.common.batching import in_a_thread
from capcritic.common.console import say
from capcritic.common.errors import CapcriticError, StorageError
from capcritic.common.hosts import is_loopback
from capcritic.embedder.devices import prepare_gpu
from capcritic.learner.training.data_parallel import DataParallel
from capcritic.learner.training.interrupts import deferred_interrupts
from capcritic.learner.training.team import Team
from capcritic.services.cluster.addresses import interfaces
from capcritic.services.cluster.relay import RelayedText, start_relay

Work = Callable[[Team, torch.device], None]
_RESTARTS = 5
_SECONDS_BETWEEN_POLLS, _SECONDS_TO_STOP = 0.2, 60


class _OwnRendezvous(TorchConfig):
    """Ray Train's listens on every interface, with no token. The learners meet in the run's folder instead."""

    class _Backend(Backend):
        share_cuda_visible_devices = True

    @property
    def backend_cls(self) -> type[Backend]:
        return self._Backend


def run_learners(work: Work, placement: Placement, run: Path, threads: int | None) -> None:
    """If one dies, all start again from the last checkpoint. They share `threads`, or else their node's cores."""
    scratch = run.absolute() / ".learners"
    relay = start_relay()
    # Pickled apart, so that a learner is in the command's folder before it opens the data.
    packed, folder = ray.cloudpickle.dumps(work), Path.cwd()
    trainer = TorchTrainer(
        lambda: _learn(packed, relay, folder, scratch, threads),
        torch_config=_OwnRendezvous(),
        scaling_config=ScalingConfig(
            num_workers=placement.count or 1,
            use_gpu=bool(placement.gpus_each()),
            resources_per_worker={"CPU": 1},
            label_selector={ROLE_LABEL: f"!in({','.join(SERVING_ROLES)})"},
        ),
        run_config=RunConfig(  # type: ignore[arg-type]  # Ray annotates it with its first Train's class.
            name=f"capcritic-{run.absolute().name}",
            storage_path=str(scratch),
            failure_config=FailureConfig(max_failures=_RESTARTS, controller_failure_limit=_RESTARTS),
        ),
    )
    try:
        _follow(in_a_thread(trainer.fit), relay)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _follow(fitted: Future[Any], relay: Any) -> None:
    stop_by = None
    with deferred_interrupts() as interrupted:
        while stop_by is None or time.monotonic() < stop_by:
            ended = fitted.done()
            for message in ray.get(relay.collect.remote(interrupted.is_set())):
                if isinstance(message, BaseException):
                    raise message
                sys.stderr.write(message)
            if ended and (error := fitted.exception()):
                raise CapcriticError(f"The learners failed {_RESTARTS + 1} times. The last time: {error}")
            if ended:
                return
            if interrupted.is_set() and stop_by is None:
                stop_by = time.monotonic() + _SECONDS_TO_STOP
            time.sleep(_SECONDS_BETWEEN_POLLS)


def _learn(packed: bytes, relay: Any, folder: Path, scratch: Path, threads: int | None) -> None:
    context, stop = train.get_context(), Event()
    first, device = context.get_world_rank() == 0, get_device()
    try:
        if not scratch.exists():
            raise StorageError(f"The learner on {ray.util.get_node_ip_address()} cannot see {scratch.parent}.")
        if folder.exists():
            os.chdir(folder)
        torch.set_num_threads(max((threads or _cores_here()) // context.get_local_world_size(), 1))
        if ray.get_gpu_ids():  # Where torch cannot use it, Ray Train has silently chosen the CPU.
            prepare_gpu(device if device.type == "cuda" else torch.device("cuda"))
        _meet(scratch, device)
        if first:
            Thread(target=_pass_on_stop, args=(relay, stop), daemon=True).start()
        with redirect_stderr(RelayedText(relay)) if first else nullcontext():
            say(f"{context.get_world_size()} learner(s) have started, on {device.type}.")
            ray.cloudpickle.loads(packed)(DataParallel(stop), device)
    except (CapcriticError, KeyboardInterrupt) as error:  # Starting again would not help.
        time.sleep(0 if first else 2)  # The first learner's last messages come before it.
        relay.post.remote(error)
    ray.get(relay.should_stop.remote())  # All that was posted has arrived.


def _meet(scratch: Path, device: torch.device) -> None:
    context, address = train.get_context(), ray.util.get_node_ip_address()
    # gloo would look the machine's name up, and listen wherever that leads.
    if interface := interfaces().get(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if is_loopback(address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    place = scratch / broadcast_from_rank_zero(uuid.uuid4().hex if context.get_world_rank() == 0 else None)
    rank, size = context.get_world_rank(), context.get_world_size()
    store = torch.distributed.FileStore(str(place), size)
    torch.distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )


def _cores_here() -> int:
    own = ray.get_runtime_context().get_node_id()
    return next(int(node["Resources"]["CPU"]) for node in ray.nodes() if node["NodeID"] == own)


def _pass_on_stop(relay: Any, stop: Event) -> None:
    while not ray.get(relay.should_stop.remote()):
        time.sleep(_SECONDS_BETWEEN_POLLS)
    stop.set()
