"""Spreads a job's batches over the workers of a Ray cluster, with Ray Data. The results come back to one writer."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from capcritic.common.console import say
from capcritic.common.errors import CapcriticError, SettingError
from capcritic.services.captioning.batches import BatchCaptioner
from capcritic.services.captioning.results import BatchResult, PhotoCaption
from capcritic.services.cluster.guarded_ray import cluster_ray, local_ray
from capcritic.services.cluster.secret_files import load_secrets_into_environment
from capcritic.services.cluster.supervisor import node_in_cluster
from capcritic.services.options import CaptionOptions

# This leaves room in a local Ray's object store for a path and its caption.
_BYTES_PER_PHOTO = 1024


class _WorkerPool(NamedTuple):
    """How many copies of the model run, and what each of them gets."""

    size: int
    cpus: int
    gpus: int


class _Worker:
    """A Ray Data actor. Rows hold JSON, since Arrow takes no file name that is not valid Unicode."""

    def __init__(self, options: CaptionOptions, all_paths: Sequence[str]) -> None:
        self._options = options
        self._all_paths = all_paths
        self._captioner: BatchCaptioner | None = None

    def __call__(self, row: dict[str, str]) -> dict[str, str]:
        try:
            # The model is loaded here, since Ray would bury an error of the constructor in its own tracebacks.
            self._captioner = self._captioner or BatchCaptioner(self._options, self._all_paths)
            outcome = asdict(self._captioner.caption(json.loads(row["paths"])))
        except CapcriticError as error:
            outcome = {"error": str(error)}
        return {"outcome": json.dumps(outcome)}


def caption_on_ray(options: CaptionOptions, batches: Sequence[Sequence[str]]) -> Iterator[BatchResult]:
    """Yields the result of each batch, in any order. The photos and the model must be at the same paths everywhere."""
    assert options.ray is not None
    path_by_absolute: dict[str, str] = {}
    rows = []
    for batch in batches:
        absolute_paths = [str(Path(path).absolute()) for path in batch]
        path_by_absolute.update(zip(absolute_paths, batch, strict=True))
        rows.append({"paths": json.dumps(absolute_paths)})

    with _connect(options.ray, options.workers, len(path_by_absolute)):
        import ray.data

        _silence_ray_data(ray.data)
        pool = _plan_workers(options, ray.nodes())
        say(f"Captioning on {pool.size} worker(s), each with {pool.cpus} CPU(s) and {pool.gpus} GPU(s).")
        outcomes = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            _Worker,
            fn_constructor_args=(_with_absolute_paths(options), list(path_by_absolute) if options.objects else []),
            compute=ray.data.ActorPoolStrategy(size=pool.size),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
        )
        for row in outcomes.iter_rows():
            outcome = json.loads(row["outcome"])
            if "error" in outcome:
                raise CapcriticError(outcome["error"])
            captions = [PhotoCaption(path_by_absolute[path], *fields) for path, *fields in outcome["captions"]]
            yield BatchResult(captions, outcome["failures"])


@contextmanager
def _connect(address: str, worker_count: int | None, photo_count: int) -> Iterator[None]:
    # Ray's core would print an error about the arguments of Ray Data's own actors, which does no harm.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address.lower() == "local":
        cpus = max(_count_usable_cpus(), worker_count or 1)
        with local_ray(cpus, photo_count * _BYTES_PER_PHOTO, torch.cuda.device_count(), shares_gpus=False):
            yield
        return

    load_secrets_into_environment()
    with node_in_cluster(address, for_learners=True) as (cluster, _), cluster_ray(cluster):
        yield


def _count_usable_cpus() -> int:
    """Returns the number of CPUs that this process may use. On Linux, a scheduler such as Slurm can limit them."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _silence_ray_data(ray_data: Any) -> None:
    """Turns off Ray Data's progress bars and notes, since the job shows its own progress."""
    context = ray_data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _plan_workers(options: CaptionOptions, nodes: list[dict[str, Any]]) -> _WorkerPool:
    """Gives each GPU a worker, or without GPUs, each node. Workers on CPUs share the cluster's CPUs equally."""
    resources = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    gpu_count = int(sum(min(node.get("GPU", 0), node["CPU"]) for node in resources))
    if gpu_count and options.device != "cpu":
        if (options.workers or 0) > gpu_count:
            raise SettingError(f"--workers is {options.workers}, but the cluster has {gpu_count} GPU(s).")
        return _WorkerPool(options.workers or gpu_count, cpus=1, gpus=1)

    cpus_by_node = [int(node["CPU"]) for node in resources]
    count = options.workers or len(cpus_by_node)
    for cpus in range(max(cpus_by_node, default=0), 0, -1):
        if sum(node_cpus // cpus for node_cpus in cpus_by_node) >= count:
            return _WorkerPool(count, cpus, gpus=0)
    raise SettingError(f"The cluster has {sum(cpus_by_node)} CPU(s), which is too few for {count or 1} worker(s).")


def _with_absolute_paths(options: CaptionOptions) -> CaptionOptions:
    """Returns options that do not depend on the working directory, which a worker does not share."""
    changes: dict[str, Any] = {"objects": options.objects and options.objects.absolute()}
    if Path(options.captioner).exists():
        changes["captioner"] = str(Path(options.captioner).absolute())
    return options.model_copy(update=changes)
