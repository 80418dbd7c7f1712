import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_text import sentences, served

from capcritic.common.errors import RewardError
from capcritic.embedder.serving.memory_cache import EmbeddingCache
from capcritic.embedder.text.sentences import SentenceModel

TEXTS = list(dict.fromkeys(sentences(random.Random(0), 30)))


@pytest.fixture(scope="module")
def expected(text_encoder):
    return SentenceModel(encoder=text_encoder, layers=2).load("cpu").encode(TEXTS)


@pytest.mark.parametrize(("cache_mib", "computed"), [(1, 5), (0, 7)])
def test_a_text_is_computed_once_and_rows_keep_their_order(text_encoder, expected, cache_mib, computed):
    server = served(text_encoder, cache_mib=cache_mib)
    for samples, references in [([0, 1, 0], [2, 1]), ([3, 2], [4, 0])]:
        vectors = server.embed([TEXTS[row] for row in samples], [TEXTS[row] for row in references])
        np.testing.assert_allclose(vectors, expected[samples + references], atol=1e-5)
    assert sum(server.passes) == computed and len(server.embed([])) == 0


@pytest.mark.parametrize("one_is_bad", [False, True])
def test_requests_that_meet_a_busy_model_share_its_next_pass_and_fail_alone(text_encoder, expected, one_is_bad):
    server, busy = served(text_encoder, cache_mib=0), threading.Event()
    bad = server.encoder.tokenize([TEXTS[2]])[0] if one_is_bad else None

    def hold(_, inputs):
        if not busy.is_set():
            busy.set()
            deadline = time.monotonic() + 60
            while len(server.station._queue) < 3 and time.monotonic() < deadline:
                time.sleep(0.001)
        elif bad in inputs[0]:
            raise MemoryError

    server.encoder.register_forward_pre_hook(hold)
    with ThreadPoolExecutor(4) as threads:
        threads.submit(server.embed, TEXTS[:1])
        busy.wait(60)
        answers = {row: threads.submit(server.embed, [TEXTS[row], TEXTS[9]]) for row in (1, 2, 3)}
    assert server.passes == ([1, 4, 2, 2, 2] if one_is_bad else [1, 4])
    for row, answer in answers.items():
        if one_is_bad and row == 2:
            with pytest.raises(RewardError, match="MemoryError"):
                answer.result()
        else:
            np.testing.assert_allclose(answer.result(), expected[[row, 9]], atol=1e-5)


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
        served(text_encoder, fingerprints={SentenceModel(encoder=text_encoder, layers=2).key: "other"})
