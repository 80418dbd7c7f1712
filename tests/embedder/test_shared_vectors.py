import numpy as np
import pytest
from tiny_text import served

from capcritic.embedder.serving.models import SlicedModels
from capcritic.embedder.serving.shared_cache import SharedVectorCache

SHAPE = (2, 16)
VECTORS = {str(number): np.full(SHAPE, number, np.float32) for number in range(300)}


@pytest.fixture(params=["disk", "redis"])
def place(request, tmp_path):
    if request.param == "disk":
        yield tmp_path
    else:
        with request.getfixturevalue("start_redis")() as redis:
            yield redis.url


def test_it_is_bounded_and_never_gives_another_texts_vector(place):
    SharedVectorCache(place, "encoder", SHAPE, 20 * 144).put(VECTORS)
    found = SharedVectorCache(place, "encoder", SHAPE, 20 * 144).get(list(VECTORS))
    assert len(found) == 20 and all((vector == VECTORS[text]).all() for text, vector in found.items())
    assert SharedVectorCache(place, "other", SHAPE, 20 * 144).get(list(VECTORS)) == {}


def test_rows_of_any_shape_come_back_whole_or_not_at_all(place):
    rows = {str(words): np.full((words, 384), words, np.float16) for words in (50, 40, 3)}
    shared = SharedVectorCache(place, "words", None, limit_bytes=1)  # So each takes the slot of the one before.
    for text, row in rows.items():
        shared.put({text: row})
        found = shared.get([*rows])
        assert [*found] == ([] if text == "50" else [text])
        assert all(each.dtype == np.float16 and np.array_equal(each, row) for each in found.values())


def test_a_second_server_computes_only_samples(place, text_encoder):
    first, second = (served(text_encoder, cache_mib=1, shared=place) for _ in range(2))
    expected = first.embed(["a dog"], ["a cat", "a red cat"])
    assert second.embed(["a dog"], ["a cat", "a red cat"]) == pytest.approx(expected, abs=1e-5)
    assert (sum(first.passes), sum(second.passes)) == (3, 1)


def test_a_full_redis_drops_vectors_and_nothing_else_and_a_dead_one_is_a_miss(start_redis):
    with start_redis("--maxmemory", "3mb", "--maxmemory-policy", "volatile-lru") as redis:
        redis.client.set("a reference set", "kept")
        shared = SharedVectorCache(redis.url, "encoder", (1, 10_000), 2**30)
        for number in range(200):
            shared.put({str(number): np.ones((1, 10_000), np.float32)})
        assert redis.client.info()["evicted_keys"] > 100 and redis.client.get("a reference set") == b"kept"
        assert shared.get(["199"])
    assert shared.get(["199"]) == {}


def test_slices_give_the_same_rows(text_encoder):
    server = served(text_encoder, cache_mib=0)
    samples, references = (["a dog", "red " * 9000, "a cat"], ["blue " * 9000, "big", "small " * 3000])
    assert SlicedModels(server).encode(server.model, samples, references) == pytest.approx(
        server.embed(samples, references), abs=1e-5
    )
