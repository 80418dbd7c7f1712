"""Starting the reward back end that a run asks for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

import torch

from capcritic.common.console import say
from capcritic.common.errors import needs_extra
from capcritic.common.messages import RewardBackend
from capcritic.embedder.sentences import Embedder, ServerPlan
from capcritic.embedder.server import EmbeddingServer
from capcritic.reward_server.inline import InlineRewards
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.local_ray import local_ray


class Rewards(RewardBackend, Protocol):
    embedder: Embedder | None

    def add(self, references: ReferenceSet) -> None: ...


@dataclass(frozen=True)
class BackendPlan:
    name: str
    actors: int
    embedding: ServerPlan | None = None


def require_backend(name: str) -> None:
    """Fail now, and not after the features are extracted. Ray is not imported: its guards are not yet set."""
    with needs_extra("train"):
        if name == "ray" and find_spec("ray") is None:
            raise ModuleNotFoundError(name="ray")


@contextmanager
def reward_backend(plan: BackendPlan, sets: Sequence[ReferenceSet], bytes_to_come: int = 0) -> Iterator[Rewards]:
    """`bytes_to_come` is for sets that will be added."""
    embedding = plan.embedding
    if plan.name == "inline":
        yield InlineRewards(sets, EmbeddingServer.start(embedding) if embedding else None)
        return
    servers = f" and {embedding.replicas} embedding server(s) on {embedding.device}" if embedding else ""
    say(f"Starting a local Ray with {plan.actors} reward actor(s){servers}.")
    cpus = plan.actors + (embedding.replicas if embedding else 0)
    with local_ray(cpus, bytes_to_come + sum(references.nbytes for references in sets)), ExitStack() as started:
        from capcritic.embedder.replicas import RayEmbedder
        from capcritic.reward_server.pool import RayRewards

        embedder = None
        if embedding:
            embedder = started.enter_context(closing(RayEmbedder(embedding, torch.get_num_threads())))
            embedder.embed(())  # A replica that cannot start fails now, and not after XE.
        yield started.enter_context(closing(RayRewards(sets, plan.actors, embedder=embedder)))
