"""What makes the server quick changes no answer: batched requests, the quick parser, and several workers."""

import asyncio
import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import httpx
import psutil
import pytest
from captions import COMPILED, REFERENCES, items, rewards_of
from servers import Service, free_port, wait_until

from benchmarks.corpus import prepare_reference_set
from capcritic.client import RequestError, RewardClient
from capcritic.common.deadline import Deadline, check_deadline
from capcritic.common.messages import ScoreRequest
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.http import request_batching
from capcritic.reward_server.http.request_batching import RequestBatcher
from capcritic.reward_server.http.work_queues import WorkQueue
from capcritic.reward_server.scoring.answers import score

ODD_CAPTIONS = ["", "?", "<think>a cat</think> a dog", "<think>never", "**a dog** runs", "a dog !!!!!!!! 😀😀", "狗"]
BODY = json.dumps({"items": items(1)}).encode()
# A reward whose import kills a worker, as the kernel does when a model does not fit in memory.
KILLED_IN_A_WORKER = """
import os, signal, sys

if "--multiprocessing-fork" in sys.orig_argv:
    os.kill(os.getpid(), signal.SIGKILL)

def reward(captions):
    return [0.0] * len(captions)
"""


def odd_requests(count):
    rng = random.Random(0)
    for seed in range(count):
        (item,) = items(1, seed, captions=2)
        item["captions"][0] = rng.choice([item["captions"][0], rng.choice(ODD_CAPTIONS)])
        item |= rng.choice([{}, {}, {"references": ["一只狗"]}, {"references": ["a dog"]}, {"ended": [False, True]}])
        options = rng.choice([{"rewards": COMPILED}, {"baseline": "group", "end_token": True}, {"extract": False}])
        yield ScoreRequest(items=[item | ({"image_id": "absent", "references": None} if seed == 7 else {})], **options)


@pytest.mark.parametrize("score_in_event_loop", [True, False])
def test_batched_requests_get_their_own_answers_and_a_wrong_one_fails_alone(score_in_event_loop, monkeypatch):
    monkeypatch.setattr(request_batching, "_MAX_SECONDS_IN_EVENT_LOOP", 60)
    data, sizes, requests = prepare_reference_set(REFERENCES, "ptb", COMPILED), [], [*odd_requests(150)]

    def scorer(request):
        sizes.append(len(request.items))
        return score(request, data, NO_MODELS)

    async def at_once():
        batcher = RequestBatcher(WorkQueue("tests", threads=2, capacity=999), score_in_event_loop)
        answers = [batcher.submit(scorer, each) for each in requests]
        answers[0].cancel()  # Its caller has given up.
        return await asyncio.gather(*answers, return_exceptions=True)

    answers = asyncio.run(at_once())
    assert max(sizes) == 32 and len(sizes) < 45
    assert isinstance(answers[7], RequestError) and "absent" in str(answers[7])
    assert all(answers[at] == score(requests[at], data, NO_MODELS) for at in range(1, 150) if at != 7)


@pytest.mark.parametrize("score_in_event_loop", [True, False])
def test_slow_work_leaves_the_event_loop_and_one_callers_deadline_is_no_others(score_in_event_loop):
    data, finished_in = prepare_reference_set(REFERENCES, "ptb"), set()

    def slow_scorer(request):
        time.sleep(0.3)
        check_deadline()
        finished_in.add(threading.current_thread())
        return score(request, data, NO_MODELS)

    async def at_once():
        batcher = RequestBatcher(WorkQueue("tests", threads=2, capacity=999), score_in_event_loop)
        with Deadline(0.25).applied():
            hurried = batcher.submit(slow_scorer, ScoreRequest(items=items(1)))
        return await asyncio.gather(
            hurried, batcher.submit(slow_scorer, ScoreRequest(items=items(2))), return_exceptions=True
        )

    assert asyncio.run(at_once())[1] == score(ScoreRequest(items=items(2)), data, NO_MODELS)
    assert threading.main_thread() not in finished_in


def exchange(service, *parts):
    with socket.create_connection(("127.0.0.1", service.port), timeout=60) as connection:
        answer = b""
        with suppress(ConnectionError):
            for part in parts:
                connection.sendall(part)
            while chunk := connection.recv(65536):
                answer += chunk
        return answer


def head(*lines):
    return b"\r\n".join([b"POST /v1/score HTTP/1.1", b"Host: x", *lines, b"", b""])


def test_an_offer_to_change_protocols_keeps_its_body(service):
    length, expected = b"Content-Length: %d" % len(BODY), httpx.post(f"{service.url}/v1/score", content=BODY).content
    offer = head(length, b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAEAAEAA")
    answer = exchange(service, offer + BODY, offer, BODY, head(length, b"Connection: close"), BODY)
    assert answer.count(expected) == 3


@pytest.mark.parametrize("start", [head()[:-2], head(b"Transfer-Encoding: chunked") + b"2\r\n{}\r\n0\r\n"])
def test_headers_and_trailers_have_a_limit(service, start):
    with (
        socket.create_connection(("127.0.0.1", service.port), timeout=10) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(start)
        for _ in range(1000):
            connection.sendall(b"X: %b\r\n" % (b"a" * 60_000))
    assert exchange(service, b"CONNECT x:1 HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 400")


def workers_of(service):
    children = psutil.Process(service.process.pid).children()
    return [each for each in children if each.status() != "zombie" and "spawn_main" in "".join(each.cmdline())]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == "zombie"
    return True


def test_workers_answer_alike_add_up_their_metrics_and_are_replaced(references_file, client, tmp_path):
    expected, file = rewards_of(client.score(items(2))), tmp_path / "references.json"
    file.write_bytes(references_file.read_bytes())
    with Service(tmp_path, "--references", file, "--workers", 2) as service:
        file.unlink()  # A later worker must not read it again.
        first, second = workers_of(service)

        def ask_each_worker(others):
            for frozen in others:
                frozen.suspend()
                with RewardClient(service.url, retries=0) as fresh:
                    assert rewards_of(fresh.score(items(2))) == expected
                frozen.resume()

        ask_each_worker([first, second])
        first.kill()
        wait_until(lambda: "Starting another" in service.log and len(workers_of(service)) == 2)
        ask_each_worker([second])
        counted = re.search(r"^capcritic_captions_total (\S+)", httpx.get(f"{service.url}/metrics").text, re.MULTILINE)
        assert float(counted[1]) == 3 * len(expected) and service.log.count("Serving on") == 1

        workers = workers_of(service)
        service.process.send_signal(signal.SIGTERM)
        assert service.process.wait(60) == 0 and all(map(has_ended, workers)) and "Traceback" not in service.log


def test_workers_end_with_a_parent_that_is_killed(tmp_path):
    with Service(tmp_path, "--workers", 2) as service:
        workers = workers_of(service)
        service.kill()
        wait_until(lambda: all(map(has_ended, workers)), 60)


def test_a_worker_that_cannot_start_gives_one_message_and_a_failing_status(start_redis, references_file, tmp_path):
    with start_redis("--maxmemory", "1") as full_redis:
        result = serve_until_it_fails(tmp_path, "--redis", full_redis.url, "--references", references_file)
    assert result.returncode == 1
    assert result.stderr.count("Error: ") == 1
    assert "Traceback" not in result.stderr


def test_a_worker_that_is_killed_while_it_starts_stops_the_server(references_file, tmp_path):
    (tmp_path / "too_large.py").write_text(KILLED_IN_A_WORKER)
    result = serve_until_it_fails(tmp_path, "--rewards", "too_large:reward", "--references", references_file)
    assert result.returncode == 1
    assert "Error: A worker ended with status -9 while it started." in result.stderr


def serve_until_it_fails(folder, *flags):
    """Runs a server with two workers that is expected to exit by itself, and returns the finished process."""
    arguments = ["serve", "--workers", 2, "--port", free_port(), "--store", folder, *flags]
    command = [sys.executable, "-m", "capcritic", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
