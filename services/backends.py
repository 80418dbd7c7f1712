"""A run's reward back end, with a reference set for each split."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

from capcritic.common.dataset import Split
from capcritic.common.errors import SettingError, needs_extra
from capcritic.common.messages import RewardAnswer, RewardBackend, RewardRequest
from capcritic.embedder.sentences import Embedder, ServerPlan
from capcritic.embedder.server import EmbeddingServer
from capcritic.learner.run_log import Observer
from capcritic.learner.team import Team
from capcritic.reward_server.hinge.ranking import Ranker, Ranking, References
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.hinge.space import ImageVectors
from capcritic.reward_server.inline import InlineRewards
from capcritic.reward_server.own_rewards import OwnFunction, OwnRewards
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.cluster.joining import Cluster
from capcritic.services.sentence_rewards import RANKED_SPLITS
from capcritic.services.service_rewards import ServiceRewards

if TYPE_CHECKING:
    from capcritic.services.cluster.pools import Pools

Publisher = Callable[[Callable[[], ReferenceSet]], str]
"""Has a set built and made ready for scoring, and gives its name."""


class Rewards(RewardBackend, Protocol):
    names: dict[Split, str]
    """Of each split's reference set."""

    def prepare_hinge(self, settings: RankingSettings, images: Mapping[Split, ImageVectors]) -> None:
        """Fit on the training split. `images` is empty for the text variant. The sets get new names."""


@dataclass(frozen=True)
class BackendPlan:
    name: str
    """ray, inline, or a service's URL."""
    embedding: ServerPlan | None = None
    """For a service, it says only which encoder the service must have."""
    cluster: Cluster | None = None
    functions: tuple[OwnFunction, ...] = ()
    pools: "Pools | None" = None
    """For ray, once they have started."""

    @property
    def embeds_on_our_cores(self) -> bool:
        return self.embedding is not None and self.embedding.device == "cpu" and self.cluster is None

    def observer(self, run: str) -> Observer | None:
        if self.cluster is None:
            return None
        from capcritic.services.cluster.learner_metrics import LearnerMetrics

        return LearnerMetrics(run)


def is_service(name: str) -> bool:
    return "://" in name


def backend_named(name: str) -> str:
    """Ray is not imported: its guards are not yet set."""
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
    plan: BackendPlan,
    references: Mapping[Split, References],
    own: Mapping[Split, OwnRewards],
    tokenizer: str,
    team: Team,
) -> Iterator[Rewards]:
    if is_service(plan.name):
        encoder = plan.embedding.fingerprint if plan.embedding else None
        with closing(ServiceRewards(plan.name, references, tokenizer, encoder)) as service:
            yield service
    elif plan.pools is None:
        inline = InlineRewards([], EmbeddingServer.start(plan.embedding) if plan.embedding else None)
        yield _PoolRewards(inline, inline.embedder, lambda build: inline.add(build()), references, own, tokenizer)
    else:
        from capcritic.reward_server.pool import RayRewards

        with closing(RayRewards(plan.pools.scorers, plan.pools.embedder)) as pool:

            def publish(build: Callable[[], ReferenceSet]) -> str:
                """One learner builds it, so that a node holds one copy however many learners there are."""
                return pool.add(team.once(lambda: pool.store(build())))

            yield _PoolRewards(pool, pool.embedder, publish, references, own, tokenizer)


class _PoolRewards:
    def __init__(
        self,
        pool: RewardBackend,
        embedder: Embedder | None,
        publish: Publisher,
        references: Mapping[Split, References],
        own: Mapping[Split, OwnRewards],
        tokenizer: str,
    ) -> None:
        self._pool, self._embedder, self._publish = pool, embedder, publish
        self._references, self._own, self._tokenizer = references, own, tokenizer
        self.names = {split: publish(partial(self._plain_set, split)) for split in references}

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        return self._pool.submit(request)

    def prepare_hinge(self, settings: RankingSettings, images: Mapping[Split, ImageVectors]) -> None:
        @cache
        def ranker() -> Ranker:
            assert self._embedder is not None
            return Ranker.fit(self._references["train"], images.get("train"), self._tokenizer, settings, self._embedder)

        def ranked_set(split: Split) -> ReferenceSet:
            ranking = Ranking.build(ranker(), self._references[split], images.get(split), self._tokenizer)
            return self._plain_set(split).with_ranking(ranking)

        for split in RANKED_SPLITS:
            self.names[split] = self._publish(partial(ranked_set, split))

    def _plain_set(self, split: Split) -> ReferenceSet:
        built, own = ReferenceSet.build(self._references[split], self._tokenizer), self._own.get(split)
        return replace(built, name=f"{built.name}-{split}", own=own) if own else built
