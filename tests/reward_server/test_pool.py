import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from servers import wait_until

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common.errors import RewardError, SettingError
from capcritic.common.messages import CAPTION_BASELINES, ScoreItem, ScoreRequest
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.services.cluster.guarded_ray import local_ray


def sentences(rng, count):
    return [" ".join(rng.choices("abcdefghij", k=rng.randrange(12))) for _ in range(count)]


@pytest.fixture(scope="module")
def references():
    rng = random.Random(0)
    return prepare_reference_set({str(image): sentences(rng, 5) for image in range(100)})


@pytest.fixture(scope="module")
def scorers(references):
    with local_ray(cpus=3, shared_bytes=references.nbytes):
        from capcritic.common.actors.placement import Placement
        from capcritic.reward_server.backends.pool import ScorerPool

        with closing(ScorerPool(Placement("scorer", 2))) as running:
            yield running


@contextmanager
def connected(address, references, actors=2, **options):
    from capcritic.reward_server.backends.pool import RayRewards

    with closing(RayRewards(address, NO_MODELS, **options)) as pool:
        pool.add(pool.store(references))
        wait_until(lambda: len(pool.dispatcher.membership.ready()) == actors)
        yield pool


@pytest.fixture
def pool(scorers, references):
    with connected(scorers.address, references) as pool:
        yield pool


def request(references, baseline="leave-one-out", images=90, end_token=True):
    rng = random.Random(1)
    items = [
        ScoreItem(
            image_id=str(image),
            captions=sentences(rng, 3),
            ended=[rng.random() < 0.8 for _ in range(3)],
            baseline_caption=sentences(rng, 1)[0] if baseline in CAPTION_BASELINES else None,
        )
        for image in rng.sample(range(100), images)
    ]
    return ScoreRequest(items=items, reference_set=references.name, baseline=baseline, end_token=end_token)


def inline(references, asked):
    return inline_backend(references).submit(asked).result()


def in_any_actor(pool, work, seconds=120):
    return pool.dispatcher.map("__ray_call__", [(lambda _: work(),)], seconds)[0]


def process_id(pool):
    return in_any_actor(pool, os.getpid)


@pytest.mark.parametrize("baseline", [None, "greedy", "sample", "leave-one-out", "group"])
def test_ray_equals_inline_exactly(pool, references, baseline):
    requests = [request(references, baseline, images, end) for images in (0, 1, 90) for end in (False, True)]
    futures = [pool.submit(asked) for asked in requests]
    assert [future.result() for future in futures] == [inline(references, asked) for asked in requests]
    assert max(futures[-1].result().items[0].rewards) > 0


def test_a_bad_request_fails_alone(pool, references):
    good = request(references)
    bad = good.model_copy(update={"items": [ScoreItem(image_id="nope", captions=["a", "b"])]})
    with pytest.raises(RewardError, match=r"^Image nope is not in reference set"):
        pool.submit(bad).result()
    with pytest.raises(RewardError, match="no reference set other"):
        pool.submit(good.model_copy(update={"reference_set": "other"})).result()
    assert pool.submit(good).result() == inline(references, good)


def test_a_killed_actor_is_replaced_and_its_work_goes_to_another(pool, references):
    before, asked = {process_id(pool), process_id(pool)}, request(references)
    assert len(before) == 2, "idle actors take turns"
    os.kill(min(before), signal.SIGKILL)
    assert pool.submit(asked).result() == inline(references, asked)
    wait_until(lambda: process_id(pool) not in before)


def test_a_frozen_actors_work_goes_to_another_and_it_gets_no_more(scorers, references):
    with connected(scorers.address, references, deadline_seconds=12) as pool:
        frozen, asked = process_id(pool), request(references)
        os.kill(frozen, signal.SIGSTOP)
        try:
            assert pool.submit(asked).result() == inline(references, asked)
            assert frozen not in {process_id(pool) for _ in range(20)}
            assert sorted(member.calls for member in pool.dispatcher.membership.ready()) == [0, 1]
        finally:
            os.kill(frozen, signal.SIGCONT)


def test_an_actor_counts_as_free_before_its_answer_is_returned(pool, monkeypatch):
    membership = pool.dispatcher.membership
    release = membership.release

    def release_on_a_busy_machine(member, exclusive):
        time.sleep(0.2)
        release(member, exclusive)

    monkeypatch.setattr(membership, "release", release_on_a_busy_machine)
    in_any_actor(pool, lambda: time.sleep(0.05))
    assert [member.calls for member in membership.ready()] == [0, 0]


def test_a_call_that_hangs_is_an_error_at_the_deadline_and_its_actors_are_replaced(pool):
    before = {process_id(pool), process_id(pool)}
    with pytest.raises(RewardError, match=r"no answer in 1\.5 seconds"):
        in_any_actor(pool, lambda: time.sleep(999), seconds=1.5)
    assert process_id(pool) not in before


def test_a_request_that_keeps_killing_actors_fails_alone(pool, references):
    asked = request(references)
    with ThreadPoolExecutor(1) as thread:
        fatal, answers = thread.submit(in_any_actor, pool, lambda: time.sleep(0.2) or os._exit(1)), []
        while not fatal.done():
            answers += [answer.result() for answer in [pool.submit(asked) for _ in range(4)]]
    assert "A request killed 3 reward scorers in turn" in str(fatal.exception())
    assert answers and answers == [inline(references, asked)] * len(answers)


def test_the_queue_is_bounded(pool):
    with pytest.raises(RewardError, match="queue of the reward scorers is full"):
        pool.dispatcher.map("version", [()] * 1025, 120)
    assert len(pool.dispatcher.map("version", [()] * 50, 120)) == 50


def test_actors_of_another_scorer_version_are_refused(scorers, references):
    with connected(replace(scorers.address, version=0), references, actors=0) as pool:
        with pytest.raises(RewardError, match=r"has scorer version \d+, and this capcritic has 0"):
            pool.submit(request(references)).result()
        assert pool.dispatcher.membership.ready() == []


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (("learner", 1, 1), r"learners need 1 GPU\(s\), and the cluster's nodes that may take them have 0"),
        (("embedder", 2, 0.25), r"embedders need 0\.5 GPU"),
        (("scorer", 4), r"scorers need 4 CPU\(s\), and the cluster's nodes that may take them have 3"),
        (("scorer", 2), r"scorers need 2 CPU\(s\), and the cluster has 1 free"),
    ],
)
def test_what_cannot_be_placed_is_an_error(pool, wanted, message):
    from capcritic.common.actors.placement import Placement

    with pytest.raises(SettingError, match=message):
        Placement(*wanted).require_resources()
    Placement("learner", 1, gpus=1, gpu_optional=True).require_resources(resource_wait_seconds=5)
