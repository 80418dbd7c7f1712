import os
import random
import signal
from contextlib import closing

import pytest

from capcritic.common.errors import RewardError
from capcritic.common.messages import CAPTION_BASELINES, RequestItem, RewardRequest
from capcritic.reward_server.inline import InlineRewards
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.local_ray import local_ray


def sentences(rng, count):
    return [" ".join(rng.choices("abcdefghij", k=rng.randrange(12))) for _ in range(count)]


@pytest.fixture(scope="module")
def references():
    rng = random.Random(0)
    return ReferenceSet.build({str(image): sentences(rng, 5) for image in range(100)})


@pytest.fixture(scope="module")
def make_pool(references):
    with local_ray(cpus=3, shared_bytes=references.nbytes):
        from capcritic.reward_server.pool import RayRewards

        yield lambda **options: closing(RayRewards([references], **options))


@pytest.fixture(scope="module")
def pool(make_pool):
    with make_pool(actors=2) as pool:
        yield pool


def request(references, baseline="leave-one-out", images=90, end_token=True):
    rng = random.Random(1)
    items = [
        RequestItem(
            image_id=str(image),
            captions=sentences(rng, 3),
            ended=[rng.random() < 0.8 for _ in range(3)],
            baseline_caption=sentences(rng, 1)[0] if baseline in CAPTION_BASELINES else None,
        )
        for image in rng.sample(range(100), images)
    ]
    return RewardRequest(items=items, reference_set=references.name, baseline=baseline, end_token=end_token)


def inline(references, asked):
    return InlineRewards([references]).submit(asked).result()


def process_id(actor):
    return actor.__ray_call__.remote(lambda _: os.getpid()).future().result(120)


@pytest.mark.parametrize("baseline", [None, "greedy", "sample", "leave-one-out", "group"])
def test_ray_equals_inline_exactly(pool, references, baseline):
    requests = [request(references, baseline, images, end) for images in (0, 1, 90) for end in (False, True)]
    futures = [pool.submit(asked) for asked in requests]
    assert [future.result() for future in futures] == [inline(references, asked) for asked in requests]
    assert max(futures[-1].result().items[0].rewards) > 0


def test_a_bad_request_fails_alone(pool, references):
    good = request(references)
    bad = good.model_copy(update={"items": [RequestItem(image_id="nope", captions=["a", "b"])]})
    with pytest.raises(RewardError, match=r"^Image nope is not in reference set"):
        pool.submit(bad).result()
    with pytest.raises(RewardError, match="no reference set other"):
        pool.submit(good.model_copy(update={"reference_set": "other"})).result()
    assert pool.submit(good).result() == inline(references, good)


def test_a_killed_actor_comes_back_with_the_same_answer(pool, references):
    before = process_id(pool._actors[0])
    os.kill(before, signal.SIGKILL)
    asked = request(references)
    assert pool.submit(asked).result() == inline(references, asked)
    assert process_id(pool._actors[0]) != before


def test_a_frozen_actor_is_an_error_at_the_deadline(make_pool, references):
    with make_pool(actors=1, deadline_seconds=0.5) as pool:
        frozen = process_id(pool._actors[0])
        os.kill(frozen, signal.SIGSTOP)
        try:
            with pytest.raises(RewardError, match=r"no answer in 0\.5 seconds"):
                pool.submit(request(references)).result()
        finally:
            os.kill(frozen, signal.SIGCONT)
