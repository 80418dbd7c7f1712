"""A server whose Redis, actors or own process die, freeze or are overloaded."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from captions import COMPILED, REFERENCES, items, rewards_of
from servers import Service, free_port, wait_until

from benchmarks.corpus import prepare_reference_set
from capcritic.client import DeadlineError, RequestError, RewardClient
from capcritic.common.errors import RewardError
from capcritic.common.messages import ScoreRequest
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.services.cluster.guarded_ray import local_ray

# The PTB tokenizer's worst case: together they take half a minute.
SLOW_CAPTIONS = ["a'" * 10_000] * 300


def status_of(service, path):
    return httpx.get(service.url + path, timeout=60).status_code


@pytest.fixture(scope="module")
def on_ray(references_file, hinge_flags, tmp_path_factory):
    flags = ("--references", references_file, "--ray", "local", "--reward-actors", 2, *hinge_flags)
    with Service(tmp_path_factory.mktemp("ray"), *flags) as running:
        yield running


@pytest.mark.system
def test_rewards_are_the_same_alone_batched_inline_through_ray_and_over_http(service, on_ray, text_encoder):
    hinge = find_rewards(["hinge"], {"hinge": {"encoder": text_encoder, "layers": 2}})
    embedder = ModelServer(ServerPlan([*hinge.values()]))
    references = prepare_reference_set(REFERENCES, "ptb", COMPILED)
    references = references.with_rewards(prepare_set(references.data, hinge, embedder).rewards)
    asked = [item | {"ended": [True, False, True]} for item in items(70)]
    with_references = [item | {"references": REFERENCES[item["image_id"]]} for item in asked]
    options = {"rewards": COMPILED | {"hinge": 1}, "baseline": "leave-one-out", "end_token": True}

    def in_this_process(items, **options):
        return score(ScoreRequest(items=items, **options), references, embedder)

    expected = in_this_process(asked, **options).items
    assert all(any(any(item.components[name]) for item in expected) for name in options["rewards"])
    with RewardClient(service.url) as over_http, RewardClient(on_ray.url) as through_ray:
        for scorer in (in_this_process, over_http.score, through_ray.score):
            mixed = [pair[number % 2] for number, pair in enumerate(zip(asked, with_references, strict=True))]
            ways = [scorer(batch, **options).items for batch in (asked, with_references, mixed)]
            ways.append([scorer([item], **options).items[0] for item in mixed])
            for answers in ways:
                for ours, theirs in zip(answers, expected, strict=True):
                    assert all(ours.components[name] == theirs.components[name] for name in COMPILED)
                    assert ours.components["hinge"] == pytest.approx(theirs.components["hinge"], abs=1e-5)
                    assert ours.advantages == pytest.approx(theirs.advantages, abs=2e-5)


@pytest.mark.slow
def test_a_frozen_embedding_server_holds_up_nothing_else_and_killed_actors_come_back(on_ray):
    with RewardClient(on_ray.url, retries=0) as client, ThreadPoolExecutor(8) as threads:
        cider, hinge = (rewards_of(client.score(items(70), rewards={name: 1})) for name in ("cider", "hinge"))
        (embedding,) = on_ray.actors("ModelActor")
        embedding.suspend()
        try:
            waiting = [threads.submit(client.score, items(70), rewards={"hinge": 1}) for _ in range(8)]
            not_ready = httpx.get(f"{on_ray.url}/readyz", timeout=60)
            assert not_ready.status_code == 503 and "embedding servers gave no answer" in not_ready.text
            assert status_of(on_ray, "/healthz") == 200
            assert rewards_of(client.score(items(70))) == cider
            assert not any(each.done() for each in waiting)
        finally:
            embedding.kill()
        on_ray.actors("RewardActor")[0].kill()
        for each in waiting:
            assert rewards_of(each.result()) == pytest.approx(hinge, abs=1e-5)
        with pytest.raises(RequestError, match="422: Image nope"):
            client.score([{"image_id": "nope", "captions": ["a"]}])
    assert status_of(on_ray, "/readyz") == 200


@pytest.mark.slow
def test_it_scores_on_a_cluster_that_it_is_pointed_at(references_file, client, tmp_path):
    with local_ray(cpus=1, shared_bytes=0):
        import ray

        flags = ("--references", references_file, "--ray", ray.get_runtime_context().gcs_address)
        with Service(tmp_path, *flags) as service, RewardClient(service.url) as theirs:
            assert theirs.score(items(70)) == client.score(items(70))
            assert not ray.available_resources().get("CPU")
        assert service.process.returncode == 0
        wait_until(lambda: ray.available_resources().get("CPU") == 1)


@pytest.mark.parametrize(
    "store", ["disk", *(pytest.param(kind, marks=pytest.mark.system) for kind in ("snapshot", "append-only"))]
)
def test_an_acknowledged_set_survives_kill_9(request, tmp_path, store):
    many = {f"{copy}-{image}": texts for copy in range(334) for image, texts in REFERENCES.items()}
    with ExitStack() as running:
        programs, flags = [], ()
        if store != "disk":
            options = ("--appendonly", "yes") if store == "append-only" else ()
            programs.append(running.enter_context(request.getfixturevalue("start_redis")(*options)))
            flags = ("--redis", programs[0].url)
        service = running.enter_context(Service(tmp_path, *flags))
        client = running.enter_context(RewardClient(service.url))
        made = client.create_set(many)
        for program in (*programs, service):
            program.kill()
        for program in (*programs, service):
            program.start()
        assert client.list_sets() == [made] and made.images > 40_000
        asked = [{"image_id": "333-9", "captions": REFERENCES["9"]}]
        assert rewards_of(client.score(asked, reference_set=made.reference_set, rewards={"rouge_l": 1})) == [1] * 4


@pytest.mark.slow
def test_replicas_share_sets_and_outlive_redis(start_redis, references_file, tmp_path):
    with ExitStack() as running:
        redis = running.enter_context(start_redis())
        first = running.enter_context(Service(tmp_path / "1", "--redis", redis.url, "--references", references_file))
        second = running.enter_context(Service(tmp_path / "2", "--redis", redis.url))
        ours, theirs = (running.enter_context(RewardClient(each.url, retries=0)) for each in (first, second))
        default, other = ours.info().reference_set, ours.create_set(REFERENCES, tokenizer="simple").reference_set
        expected = ours.score(items(5), reference_set=other)
        assert theirs.score(items(5), reference_set=other) == expected

        redis.kill()
        assert theirs.score(items(5), reference_set=other) == expected
        for needs_redis in (lambda: theirs.score([], reference_set=default), lambda: ours.create_set(REFERENCES)):
            with pytest.raises(RewardError, match="503: Redis at"):
                needs_redis()
        assert (status_of(first, "/healthz"), status_of(first, "/readyz")) == (200, 503)

        redis.start()
        assert theirs.score(items(5), reference_set=default) == ours.score(items(5))
        ours.delete_set(other)
        deleted = {"items": [], "reference_set": other}
        wait_until(lambda: httpx.post(f"{second.url}/v1/score", json=deleted).status_code == 404, 60)
        redis.client.flushall()
        wait_until(lambda: [each.reference_set for each in theirs.list_sets()] == [default], 60)


def test_a_redis_that_may_evict_sets_is_refused(start_redis, tmp_path):
    with start_redis("--maxmemory", "50mb", "--maxmemory-policy", "allkeys-lru") as redis:
        with pytest.raises(RuntimeError, match="may drop reference sets"):
            Service(tmp_path, "--redis", redis.url)
        redis.client.config_set("maxmemory-policy", "volatile-lru")
        with Service(tmp_path, "--redis", redis.url) as service:
            assert status_of(service, "/readyz") == 200


def half_sent(service, body):
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=60)
    connection.sendall(b"POST /v1/score HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body[:-1]))
    return connection


def in_progress(service):
    lines = httpx.get(f"{service.url}/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("capcritic_requests_in_progress")) - 1


def test_overload_is_a_429_and_passes(service, client):
    with ExitStack() as connections:
        for _ in range(16):  # These leave less than one more such body's room.
            connections.enter_context(half_sent(service, b" " * (15 * 2**19)))

        def answer():
            return httpx.post(f"{service.url}/v1/score", content=b'{"items": []}'.ljust(2**23), timeout=60)

        refused = answer()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert status_of(service, "/healthz") == 200 and client.score(items(1)).items
    wait_until(lambda: answer().status_code == 200, 60)


def test_slow_work_and_slow_senders_end_at_the_deadline(references_file, tmp_path):
    with Service(tmp_path, "--references", references_file, "--deadline", 1) as service:
        with RewardClient(service.url, retries=0) as client, half_sent(service, b"{}") as stalled:
            for _ in range(3):  # More than its queue has threads, so the work must really have stopped.
                with pytest.raises(RewardError, match="504: The deadline of 1 seconds"):
                    client.score([{"image_id": "0", "captions": SLOW_CAPTIONS}])
            assert stalled.recv(99).startswith(b"HTTP/1.1 504")
        with RewardClient(service.url) as client:
            assert (
                client.score([{"image_id": "0", "captions": [" " * 20_000] * 20}], filler_penalty=False)
                .items[0]
                .rewards
                == [0] * 20
            )


@pytest.mark.slow
def test_sigterm_answers_what_is_in_flight_and_a_client_waits_out_the_restart(references_file, tmp_path):
    body = json.dumps({"items": items(2)}).encode()
    with Service(tmp_path, "--references", references_file) as service, half_sent(service, body) as connection:
        wait_until(lambda: in_progress(service) == 1)
        service.process.send_signal(signal.SIGTERM)
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", service.port)))
        connection.sendall(body[-1:])
        answer = connection.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 200") and service.process.wait(60) == 0

        with RewardClient(service.url, retries=None) as client, ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(client.score, items(2))
            service.start()
            assert waiting.result().model_dump(exclude_none=True) == json.loads(answer.partition(b"\r\n\r\n")[2])


def test_the_client_gives_up_by_its_retries_and_by_its_deadline():
    with pytest.raises(RewardError, match=r"failed 3 times \(ConnectError"):
        RewardClient(f"http://127.0.0.1:{free_port()}", retries=2).info()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(DeadlineError, match="no answer"):
        RewardClient(f"http://127.0.0.1:{silent.getsockname()[1]}", deadline=0.3, retries=None).info()
