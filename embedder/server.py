"""The embedding server: one encoder and one cache, shared by any number of threads."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Self

import numpy as np
import torch

from capcritic.common.errors import RewardError
from capcritic.embedder.cuda import prepare_gpu
from capcritic.embedder.embedding_cache import EmbeddingCache
from capcritic.embedder.infersent import InferSent
from capcritic.embedder.pretrained import loading
from capcritic.embedder.sentence_encoder import SentenceEncoder
from capcritic.embedder.sentences import SentenceSettings, ServerPlan, Vectors
from capcritic.embedder.shared_vectors import SharedVectors
from capcritic.embedder.transformer_layers import TransformerLayers


def load_sentence_encoder(settings: SentenceSettings) -> SentenceEncoder:
    with loading(f"hinge.encoder = '{settings.encoder}'", "a sentence encoder"):
        if settings.word_vectors and settings.infersent_version:
            return InferSent(Path(settings.encoder), Path(settings.word_vectors), settings.infersent_version)
        return TransformerLayers(settings.encoder, settings.layers)


@dataclass(frozen=True)
class _Request:
    samples: Sequence[str]
    references: Sequence[str]
    answer: Future[Vectors] = field(default_factory=Future)


class EmbeddingServer:
    """Requests that arrive while the encoder is busy are answered together, so none ever waits for a timer."""

    def __init__(self, encoder: SentenceEncoder, cache_bytes: int, shared: SharedVectors | None = None) -> None:
        self._encoder, self._cache, self._shared = encoder, EmbeddingCache(cache_bytes), shared
        self._waiting: deque[_Request] = deque()
        self._turn = Lock()
        self.count_lookups: Callable[[int, int], None] = lambda hits, misses: None

    @classmethod
    def start(cls, plan: ServerPlan) -> Self:
        if plan.device != "cpu":
            prepare_gpu(torch.device(plan.device))
        encoder = load_sentence_encoder(plan.settings)
        if encoder.fingerprint() != plan.fingerprint:
            raise RewardError(f"The sentence encoder {plan.settings.encoder} has changed since the run began.")
        limit = plan.cache_mib * 2**20
        shared = SharedVectors(plan.shared, plan.fingerprint, encoder.shape, limit) if plan.shared and limit else None
        return cls(encoder.to(plan.device), limit // plan.replicas, shared)

    def embed(self, samples: Sequence[str], references: Sequence[str] = ()) -> Vectors:
        request = _Request(samples, references)
        self._waiting.append(request)
        with self._turn:
            if not request.answer.done():
                self._answer([self._waiting.popleft() for _ in range(len(self._waiting))])
        return request.answer.result()

    def _answer(self, requests: list[_Request]) -> None:
        try:
            vectors = self._vectors_for(requests)
        except Exception as error:  # Whatever it is, the other threads are waiting to hear of it.
            if not isinstance(error, RewardError):
                error = RewardError(f"The sentence encoder failed: {error!r}")
            for request in requests:
                request.answer.set_exception(error)
            return
        for request in requests:
            rows = [vectors[text] for text in (*request.samples, *request.references)]
            request.answer.set_result(np.array(rows, np.float32).reshape(len(rows), *self._encoder.shape))

    def _vectors_for(self, requests: list[_Request]) -> dict[str, Vectors]:
        is_reference = {text: False for request in requests for text in request.samples}
        is_reference |= {text: True for request in requests for text in request.references}
        vectors = {text: vector for text in is_reference if (vector := self._cache.get(text)) is not None}
        if self._shared:
            vectors |= self._shared.get([text for text in is_reference if is_reference[text] and text not in vectors])
        missing = [text for text in is_reference if text not in vectors]
        self.count_lookups(len(vectors), len(missing))
        vectors |= zip(missing, self._encoder.encode(missing), strict=True)
        if self._shared:
            self._shared.put({text: vectors[text] for text in missing if is_reference[text]})
        for text, vector in vectors.items():
            self._cache.put(text, vector, is_reference[text])
        return vectors
