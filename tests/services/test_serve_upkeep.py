"""A server that is left running: damaged sets, labels, idle connections and a managed Redis."""

import select
import socket
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from captions import REFERENCES, items, rewards_of
from servers import Service

import capcritic
from benchmarks.corpus import prepare_reference_set
from capcritic.client import RequestError, RewardClient
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.http.bodies import EvaluateRequest
from capcritic.reward_server.http.catalog import LoadedSet
from capcritic.reward_server.http.reward_service import evaluate_corpus
from capcritic.reward_server.sets import caption_set

SETS = [{"a": [f"a {animal} runs"], "b": ["a bird flies"]} for animal in ("dog", "cat", "cow")]


@pytest.mark.parametrize("store", ["disk", "redis"])
def test_a_damaged_set_fails_alone_and_can_be_deleted_or_made_again(request, references_file, tmp_path, store):
    with ExitStack() as running:
        redis = running.enter_context(request.getfixturevalue("start_redis")()) if store == "redis" else None
        flags = ("--references", references_file, *(("--redis", redis.url) if redis else ()))
        service = running.enter_context(Service(tmp_path, *flags))
        client = running.enter_context(RewardClient(service.url, retries=0))
        default, deleted, remade = (
            client.info().reference_set,
            *(client.create_set(each).reference_set for each in SETS[:2]),
        )
        service.kill()
        for name, content in ((default, b""), (deleted, b'{"format_ver'), (remade, b"\0" * 99)):
            if redis:
                redis.client.hset("capcritic:sets", name, content)
            else:
                (tmp_path / "reference-sets" / f"{name}.json").write_bytes(content)
        service.start()

        with pytest.warns(capcritic.CapcriticWarning, match="is damaged"):
            assert [each.reference_set for each in client.list_sets()] == [default]
        with pytest.raises(RequestError, match=r"is damaged.*Create the set again, or delete it"):
            client.get_set(remade)
        new = client.create_set(SETS[2]).reference_set
        client.delete_set(deleted)
        client.create_set(SETS[1])
        assert {each.reference_set for each in client.list_sets()} == {default, remade, new}


def test_a_set_keeps_its_label_and_its_time(references_file, tmp_path):
    with Service(tmp_path, "--references", references_file) as service, RewardClient(service.url) as client:
        default = client.get_set(client.info().reference_set)
        assert default.label == "references.json" and datetime.now(UTC) - default.created < timedelta(minutes=10)
        renamed = client.create_set(REFERENCES, label="ours, v2")
        assert renamed == default.model_copy(update={"label": "ours, v2"}) == client.create_set(REFERENCES)
        service.kill()
        service.start()
        assert client.list_sets() == [renamed]


def test_frozen_frequencies_are_not_built_again(monkeypatch):
    stored = LoadedSet(prepare_reference_set(REFERENCES, "ptb"), REFERENCES, None, 0)
    predictions = {image: REFERENCES[image][0][:-9] for image in ("7", "30")}
    with pytest.warns(capcritic.CapcriticWarning):
        expected = capcritic.evaluate(predictions, REFERENCES, idf=REFERENCES)
    count, sizes = caption_set.count_ngrams, []
    monkeypatch.setattr(caption_set, "count_ngrams", lambda texts, ends: sizes.append(len(ends)) or count(texts, ends))
    for tokenizer in ("ptb", "ptb", "simple", "simple"):
        request = EvaluateRequest(predictions=predictions, frozen_idf=True)
        answer = evaluate_corpus(request, stored, Evaluator.from_metrics(None, {}, tokenizer=tokenizer), True)
        assert tokenizer != "ptb" or (answer.scores, answer.signature) == (expected.scores, expected.signature)
    assert sizes == [8, 8, 8, 4 * len(REFERENCES), 8] and "covers 2 of the 120" in answer.warnings[0]


@pytest.mark.parametrize("start", [b"", b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"], ids=["new", "reused"])
def test_a_connection_that_never_finishes_its_headers_is_closed(tmp_path, start):
    with Service(tmp_path, "--deadline", 1) as service, httpx.Client() as patient:
        assert patient.get(f"{service.url}/healthz").status_code == 200
        silent, dripping = (socket.create_connection(("127.0.0.1", service.port), timeout=30) for _ in range(2))
        with silent, dripping:
            dripping.sendall(start)
            while start and not dripping.recv(999).endswith(b"}"):
                pass
            with suppress(ConnectionError):
                for byte in b"GET / HTTP/1.1\r\nX: " + b"a" * 150:
                    dripping.sendall(bytes([byte]))
                    if select.select([dripping], [], [], 0.2)[0]:
                        break
                else:
                    pytest.fail("It was kept open.")
            with suppress(ConnectionError):
                assert silent.recv(1) == b""
        assert patient.get(f"{service.url}/healthz").status_code == 200


@pytest.mark.parametrize("refusal", ["renamed", "access list", "no INFO"])
def test_it_works_with_a_managed_redis_and_says_whose_durability_is(
    start_redis, references_file, client, tmp_path, refusal
):
    hidden = {"renamed": ["BGSAVE", "CONFIG"], "no INFO": ["BGSAVE", "CONFIG", "INFO"]}.get(refusal, [])
    with start_redis(*(word for name in hidden for word in ("--rename-command", name, ""))) as redis:
        if refusal == "access list":
            redis.client.execute_command("ACL", "SETUSER", "default", "-bgsave", "-config")
        flags = ("--redis", redis.url, "--references", references_file)
        with Service(tmp_path, *flags) as service, RewardClient(service.url) as theirs:
            assert rewards_of(theirs.score(items(5))) == rewards_of(client.score(items(5)))
            theirs.delete_set(theirs.create_set(SETS[0]).reference_set)
            assert service.log.count("durability is the provider's") == 1
