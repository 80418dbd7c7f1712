import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_text import sentences

from capcritic.common.errors import RewardError
from capcritic.embedder.embedding_cache import EmbeddingCache
from capcritic.embedder.sentences import SentenceSettings, ServerPlan
from capcritic.embedder.server import EmbeddingServer, load_sentence_encoder

TEXTS = list(dict.fromkeys(sentences(random.Random(0), 30)))


@pytest.fixture
def encoder(text_encoder):
    """Notes how many sentences each of its passes had."""
    encoder = load_sentence_encoder(SentenceSettings(encoder=text_encoder, layers=2))
    encoder.expected, encoder.passes = encoder.encode(TEXTS), []
    encoder.register_forward_pre_hook(lambda _, inputs: encoder.passes.append(len(inputs[0])))
    return encoder


@pytest.mark.parametrize(("cache_bytes", "computed"), [(2**20, 5), (0, 7)])
def test_a_text_is_computed_once_and_rows_keep_their_order(encoder, cache_bytes, computed):
    server = EmbeddingServer(encoder, cache_bytes)
    for samples, references in [([0, 1, 0], [2, 1]), ([], []), ([3, 2], [4, 0])]:
        vectors = server.embed([TEXTS[row] for row in samples], [TEXTS[row] for row in references])
        np.testing.assert_allclose(vectors, encoder.expected[samples + references], atol=1e-5)
    assert sum(encoder.passes) == computed


@pytest.mark.parametrize("fails", [False, True])
def test_requests_that_meet_a_busy_encoder_share_its_next_pass(encoder, fails):
    server, busy = EmbeddingServer(encoder, 0), threading.Event()

    def hold(*_):
        if not busy.is_set():
            busy.set()
            deadline = time.monotonic() + 60
            while len(server._waiting) < 3 and time.monotonic() < deadline:
                time.sleep(0.001)
        elif fails and len(encoder.passes) == 2:
            raise MemoryError

    encoder.register_forward_pre_hook(hold)
    with ThreadPoolExecutor(4) as threads:
        threads.submit(server.embed, TEXTS[:1])
        busy.wait(60)
        answers = {row: threads.submit(server.embed, [TEXTS[row], TEXTS[9]]) for row in (1, 2, 3)}
    assert encoder.passes == [1, 4]
    for row, answer in answers.items():
        if fails:
            with pytest.raises(RewardError, match="MemoryError"):
                answer.result()
        else:
            np.testing.assert_allclose(answer.result(), encoder.expected[[row, 9]], atol=1e-5)
    np.testing.assert_allclose(server.embed(TEXTS[:2]), encoder.expected[:2], atol=1e-5)


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.booleans())), st.integers(0, 6))
def test_the_cache_keeps_its_limit_and_drops_old_samples_first(uses, room):
    vector = np.zeros((1, 10_000), np.float32)
    cache, held = EmbeddingCache(int((room + 0.5) * vector.nbytes)), {}
    for text, is_reference in uses:
        cache.put(text, vector, is_reference)
        held[text] = held.pop(text, False) or is_reference
        if len(held) > room:
            del held[min(held, key=held.get)]
        assert {each for each in "abcdefgh" if cache.get(each) is not None} == set(held)


def test_a_server_does_not_start_with_other_weights(text_encoder):
    with pytest.raises(RewardError, match="has changed since the run began"):
        EmbeddingServer.start(ServerPlan(SentenceSettings(encoder=text_encoder), "other", "cpu", 1, 1))
