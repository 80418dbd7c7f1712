"""A run's rewards, from a reward service."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from threading import Semaphore, Thread

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import RequestError, SettingError
from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.common.readers.documents import table_of_pairs
from capcritic.embedder.sentences import SentenceSettings
from capcritic.reward_server.hinge.ranking import References
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.hinge.space import ImageVectors
from capcritic.reward_server.scorer import SCORER_VERSION
from capcritic.reward_server.service.client import RewardClient
from capcritic.reward_server.sets.definition import SetDefinition, name_of
from capcritic.services.sentence_rewards import RANKED_SPLITS

# Time for the server to restart, or to fit the hinge reward.
_WAIT_SECONDS = 600
_REQUESTS_AT_ONCE = 2


def require_service(url: str, encoder: SentenceSettings | None) -> str | None:
    """Raises unless it answers and has `encoder`, whose fingerprint it gives."""
    with RewardClient(url, deadline=15) as client:
        theirs = client.info().encoder
    if encoder is None:
        return None
    if theirs is None:
        raise SettingError(f"rl.rewards has hinge, and {url} does not serve it. Start it with --rewards cider,hinge.")
    if (theirs.name, theirs.layers) != (encoder.encoder, encoder.layers):
        raise SettingError(
            f"{url} has hinge.encoder = '{theirs.name}' and hinge.layers = {theirs.layers}, but the recipe has "
            f"'{encoder.encoder}' and {encoder.layers}. Change one of them with --set."
        )
    return theirs.fingerprint


class ServiceRewards:
    def __init__(self, url: str, references: Mapping[Split, References], tokenizer: str, encoder: str | None) -> None:
        self._client = RewardClient(url, deadline=_WAIT_SECONDS, retries=None)
        self._references, self._tokenizer, self._encoder = references, tokenizer, encoder
        self._turns = Semaphore(_REQUESTS_AT_ONCE)
        say(f"Sending the reference sets to {url}.")
        self.names = {split: self._store(SetDefinition(each, tokenizer), split) for split, each in references.items()}

    def prepare_hinge(self, settings: RankingSettings, images: Mapping[Split, ImageVectors]) -> None:
        for split in RANKED_SPLITS:
            ranked_as = None if split == "train" else self.names["train"]
            ranked = SetDefinition(self._references[split], self._tokenizer, settings, images.get(split), ranked_as)
            self.names[split] = self._store(ranked, f"{split}, for hinge")

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        future: Future[RewardAnswer] = Future()

        def ask() -> None:
            try:
                with self._turns:
                    fields = request.model_dump()
                    answer = self._client.score(**fields, scorer_version=SCORER_VERSION, encoder=self._encoder)
                future.set_result(RewardAnswer(**answer.model_dump(exclude={"encoder"})))
            except Exception as error:  # Whatever it is, the learner is waiting to hear of it.
                future.set_exception(error)

        Thread(target=ask, daemon=True).start()  # An executor's thread would hold up Ctrl-C while the server is down.
        return future

    def close(self) -> None:
        self._client.close()

    def _store(self, definition: SetDefinition, part: str) -> str:
        with suppress(RequestError):  # One that is there already needs no upload, and no admin key.
            return self._client.get_set(name_of(definition.to_bytes())).reference_set
        references, vectors = definition.references, definition.image_vectors
        return self._client.create_set(
            table_of_pairs(references.items(), "references"),
            label=f"capcritic train: {part}",
            reference_separator="none",
            extract=False,
            tokenizer=definition.tokenizer,
            image_vectors=None if vectors is None else dict(zip(references, vectors, strict=True)),
            hinge=definition.hinge.model_dump(),
            ranked_as=definition.ranked_as,
        ).reference_set
