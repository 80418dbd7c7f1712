"""Starting the reward back end that a run asks for, with a reference set for each split."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

import torch

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import SettingError, needs_extra
from capcritic.common.messages import RewardAnswer, RewardBackend, RewardRequest
from capcritic.embedder.sentences import Embedder, ServerPlan
from capcritic.embedder.server import EmbeddingServer
from capcritic.reward_server.hinge.ranking import Ranker, Ranking, References
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.hinge.space import ImageVectors
from capcritic.reward_server.inline import InlineRewards
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.local_ray import local_ray
from capcritic.services.sentence_rewards import RANKED_SPLITS
from capcritic.services.service_rewards import ServiceRewards

_BYTES_FOR_VECTORS = 128 * 2**20


class Rewards(RewardBackend, Protocol):
    names: dict[Split, str]
    """Of each split's reference set."""

    def prepare_hinge(self, settings: RankingSettings, images: Mapping[Split, ImageVectors]) -> None:
        """Fit on the training split. `images` is empty for the text variant. The sets get new names."""


@dataclass(frozen=True)
class BackendPlan:
    name: str
    """ray, inline, or a service's URL."""
    actors: int
    embedding: ServerPlan | None = None
    """For a service, it says only which encoder the service must have."""

    @property
    def embeds_on_our_cores(self) -> bool:
        return self.embedding is not None and self.embedding.device == "cpu"


class _Pool(RewardBackend, Protocol):
    embedder: Embedder | None

    def add(self, references: ReferenceSet) -> None: ...


def is_service(name: str) -> bool:
    return "://" in name


def backend_named(name: str) -> str:
    """Fail now, and not after the features are extracted. Ray is not imported: its guards are not yet set."""
    if is_service(name):
        return name
    if name.lower() not in ("ray", "inline"):
        raise SettingError(f"--rewards takes ray, inline or a service's URL, not '{name}'. For which, set rl.rewards.")
    with needs_extra("train"):
        if name.lower() == "ray" and find_spec("ray") is None:
            raise ModuleNotFoundError(name="ray")
    return name.lower()


@contextmanager
def reward_backend(
    plan: BackendPlan, references: Mapping[Split, References], tokenizer: str, image_vector_size: int
) -> Iterator[Rewards]:
    embedding = plan.embedding
    if is_service(plan.name):
        encoder = embedding.fingerprint if embedding else None
        with closing(ServiceRewards(plan.name, references, tokenizer, encoder)) as service:
            yield service
        return
    sets = {split: ReferenceSet.build(each, tokenizer) for split, each in references.items()}
    if plan.name == "inline":
        embedder = EmbeddingServer.start(embedding) if embedding else None
        yield _PoolRewards(InlineRewards(sets.values(), embedder), references, sets)
        return
    shared_bytes = sum(each.nbytes for each in sets.values())
    if embedding:  # The sets go in again with their rankings, and vectors pass through.
        ranked = (sets[split].nbytes + 4 * image_vector_size * len(references[split]) for split in RANKED_SPLITS)
        shared_bytes += sum(ranked) + _BYTES_FOR_VECTORS
    with _ray_pool(plan, list(sets.values()), shared_bytes) as pool:
        yield _PoolRewards(pool, references, sets)


@contextmanager
def _ray_pool(plan: BackendPlan, sets: list[ReferenceSet], shared_bytes: int) -> Iterator[_Pool]:
    embedding = plan.embedding
    servers = f" and {embedding.replicas} embedding server(s) on {embedding.device}" if embedding else ""
    say(f"Starting a local Ray with {plan.actors} reward actor(s){servers}.")
    with local_ray(plan.actors + (embedding.replicas if embedding else 0), shared_bytes), ExitStack() as started:
        from capcritic.embedder.replicas import RayEmbedder
        from capcritic.reward_server.pool import RayRewards

        embedder = None
        if embedding:
            embedder = started.enter_context(closing(RayEmbedder(embedding, torch.get_num_threads())))
            embedder.check()  # A replica that cannot start fails now, and not after XE.
        yield started.enter_context(closing(RayRewards(sets, plan.actors, embedder=embedder)))


class _PoolRewards:
    def __init__(self, pool: _Pool, references: Mapping[Split, References], sets: Mapping[Split, ReferenceSet]) -> None:
        self._pool, self._references, self._sets = pool, references, sets
        self.names = {split: each.name for split, each in sets.items()}

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        return self._pool.submit(request)

    def prepare_hinge(self, settings: RankingSettings, images: Mapping[Split, ImageVectors]) -> None:
        embedder, tokenizer = self._pool.embedder, self._sets["train"].tokenizer
        assert embedder is not None
        ranker = Ranker.fit(self._references["train"], images.get("train"), tokenizer, settings, embedder)
        for split in RANKED_SPLITS:
            ranking = Ranking.build(ranker, self._references[split], images.get(split), tokenizer)
            ranked = self._sets[split].with_ranking(ranking)
            self._pool.add(ranked)
            self.names[split] = ranked.name
