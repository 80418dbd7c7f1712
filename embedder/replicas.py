"""The embedding server as Ray actors."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray

from capcritic.embedder.ray_calls import RESTARTING, answers_of
from capcritic.embedder.sentences import ServerPlan, Vectors

# Long enough for BERT-large to start, and embed a validation batch, on a small CPU.
DEADLINE_SECONDS = 1800
_CONCURRENT_REQUESTS = 96


class EmbeddingActor:
    def __init__(self, plan: ServerPlan, threads: int) -> None:
        import torch  # Only here: the reward actors, which call this one, do without it.

        from capcritic.embedder.server import EmbeddingServer

        self._server, self._set_threads = EmbeddingServer.start(plan), lambda: torch.set_num_threads(threads)

    def embed(self, samples: list[str], references: list[str]) -> Vectors:
        self._set_threads()  # OpenMP keeps the number for each calling thread.
        return self._server.embed(samples, references)


class RayEmbedder:
    """A text always goes to the same replica, so only one computes and caches it. Actors can be given a copy."""

    def __init__(self, plan: ServerPlan, threads: int, gpus: float = 0) -> None:
        """The replicas share `threads`. Each reserves `gpus` of a cluster's."""
        options = {"num_cpus": 1, "num_gpus": gpus, "max_concurrency": _CONCURRENT_REQUESTS}
        actor_class = ray.remote(EmbeddingActor).options(**options, **RESTARTING)
        each = max(threads // plan.replicas, 1)
        self.actors: list[Any] = [actor_class.remote(plan, each) for _ in range(plan.replicas)]

    def embed(self, samples: Sequence[str], references: Sequence[str] = ()) -> Vectors:
        texts = [*samples, *references]
        owners = np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], np.int64) % len(self.actors)

        def ask(number: int) -> Any:
            rows = np.flatnonzero(owners == number)
            share, first_reference = [texts[row] for row in rows], rows.searchsorted(len(samples))
            return self.actors[number].embed.remote(share[:first_reference], share[first_reference:])

        calls = map(ask, range(len(self.actors)))
        by_replica = np.concatenate(answers_of(calls, "embedding server", DEADLINE_SECONDS))
        return by_replica[owners.argsort(kind="stable").argsort()]

    def check(self) -> None:
        """Raises unless every replica has started. It does not wait for the encoder's turn."""
        answers_of((actor.__ray_ready__.remote() for actor in self.actors), "embedding server", DEADLINE_SECONDS)

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
