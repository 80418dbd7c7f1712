"""The routes of a live server."""

import base64
import json
import subprocess
import sys

import httpx
import numpy as np
import pytest
from captions import COMPILED, REFERENCES, items, rewards_of
from runs import CAPCRITIC
from servers import Service

import capcritic
from capcritic.client import RequestError, RewardClient

ITEM = {"image_id": "0", "captions": ["a dog"]}
TWO_IMAGES = {"a": ["a dog runs"], "b": ["a cat sits"]}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A server with no options."""
    with Service(tmp_path_factory.mktemp("bare"), "--max-sets", 3) as running:
        yield running


def post(service, body, path="/v1/score", **options):
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    return httpx.post(service.url + path, content=content, timeout=120, **options)


def test_with_no_options_it_gives_evaluates_cider(service, references_file):
    predictions = {item["image_id"]: f"{item['captions'][0].upper()}, isn't it?" for item in items(120)}
    expected = capcritic.evaluate(predictions, references_file)
    asked = [{"image_id": int(image), "captions": [caption]} for image, caption in predictions.items()]
    answer = post(service, {"items": asked}).json()
    rewards = [expected.per_image[image]["CIDEr"] for image in predictions]
    assert answer["items"] == [{"rewards": [each], "components": {"cider": [each]}} for each in rewards]
    assert max(rewards) > 0
    assert (len(answer["reference_set"]), answer["scorer_version"]) == (32, 3)

    corpus = post(service, {"predictions": predictions, "per_image": True}, "/v1/evaluate").json()
    assert (corpus["scores"], corpus["signature"]) == (pytest.approx(expected.scores), expected.signature)
    assert corpus["per_image"] == expected.per_image


def test_one_image_is_evaluated_with_the_sets_frequencies(client):
    prediction = {"7": REFERENCES["7"][0]}
    assert "frozen_idf" in client.evaluate(prediction).warnings[-1]
    with pytest.raises(RequestError, match="frozen_idf"):
        client.evaluate(prediction, metrics="cider")
    (reward,) = rewards_of(client.score([{"image_id": 7, "captions": [prediction["7"]]}]))
    assert client.evaluate(prediction, metrics="cider", frozen_idf=True).scores == {"CIDEr": reward} != {"CIDEr": 0}


def test_chinese_is_split_wherever_it_comes_in(service, client):
    references = {"a": ["一只小狗在草地上奔跑"], "b": ["两个小孩在海边玩耍"]}
    predictions = {"a": "一只狗在草地上跑", "b": "两个孩子在海边玩"}
    expected = capcritic.evaluate(predictions, references, tokenizer="unicode")
    answer = post(service, {"predictions": predictions, "references": references}, "/v1/evaluate").json()
    assert (answer["scores"], answer["signature"]) == (expected.scores, expected.signature)
    made = client.create_set(references)
    item = {"image_id": "a", "captions": [predictions["a"]]}
    stored = client.score([item], reference_set=made.reference_set)
    inline = client.score([item | {"references": references["a"]}], rewards={"rouge_l": 1})
    assert [*rewards_of(stored), *rewards_of(inline)] == [expected.per_image["a"][key] for key in ("CIDEr", "ROUGE_L")]
    assert made.tokenizer == "unicode" and rewards_of(stored)[0] > 1
    client.delete_set(made.reference_set)


def test_without_a_set_it_says_how_to_make_one(bare):
    inline = {"captions": ["a dog runs"], "references": ["A dog runs."]}
    for body in ({"items": [ITEM]}, {"items": [inline]}, {"items": [ITEM], "rewards": {"chrf": 1}}):
        answer = post(bare, body)
        assert answer.status_code == 422
        assert "--references FILE" in answer.text and "/v1/reference-sets" in answer.text
    assert post(bare, {"items": [inline], "rewards": {"rouge_l": 1}}).json()["items"][0]["rewards"] == [1]
    assert "--rewards cider,hinge" in post(bare, {"items": [inline], "rewards": {"hinge": 1}}).text


def test_sets_are_created_listed_limited_and_deleted(bare):
    with RewardClient(bare.url) as client:
        made = client.create_set({"a": "Ein Hund läuft.", "b": "Eine Katze", "c": ["Ein Bus", "Bus"]})
        assert (made.images, made.references_per_image.median, made.words_per_reference.max) == (3, 1, 3)
        assert "67% of the images have one reference" in made.warnings[-1]
        assert client.create_set({"c": ["Ein Bus", "Bus"], "b": "Eine Katze", "a": "Ein Hund läuft."}) == made
        assert client.list_sets() == [made] == [client.get_set(made.reference_set)]
        asked = {"items": [{"image_id": "a", "captions": ["ein Hund"]}], "reference_set": made.reference_set}
        assert rewards_of(client.score(**asked))[0] > 0

        for tokenizer in ("simple", "unicode"):
            client.create_set(TWO_IMAGES, tokenizer=tokenizer)
        with pytest.raises(RequestError, match=r"409.*limit of 3 reference sets"):
            client.create_set(TWO_IMAGES)
        for each in client.list_sets():
            client.delete_set(each.reference_set)
        with pytest.raises(RequestError, match="404: There is no reference set"):
            client.score(**asked)
        with pytest.raises(RequestError, match="404: There is no reference set with the name or label"):
            client.delete_set("../../v1/info")


@pytest.mark.parametrize("label", ["pets", "my set/v1.2?", ".."])
def test_a_label_stands_for_its_set_wherever_a_name_does(bare, label):
    references = {"a": ["a dog runs"], "b": ["a cat sits"]}
    item = {"image_id": "a", "captions": ["a dog runs"]}
    with RewardClient(bare.url, retries=0) as client:
        name = client.create_set(references, label=label).reference_set
        assert client.get_set(label).reference_set == name
        assert client.score([item], reference_set=label) == client.score([item], reference_set=name)
        assert client.score([item], reference_set=label).reference_set == name
        assert client.evaluate({"a": "a dog", "b": "a cat"}, reference_set=label).reference_set == name
        ranked = client.create_set(TWO_IMAGES, ranked_as=label)
        assert ranked.ranked_as == name
        client.delete_set(ranked.reference_set)

        scorer = capcritic.Scorer(bare.url, rewards="rouge_l", reference_set=label)
        assert scorer.score(["a dog runs"], image_ids=["a"]) == [1]
        other = client.create_set(references | {"a": ["two birds"]}, label=label).reference_set
        with pytest.raises(RequestError, match=f"409: Several sets have the label.*{other}"):
            client.score([item], reference_set=label)
        assert scorer.score(["a dog runs"], image_ids=["a"]) == [1], "a scorer keeps the set that it began with"

        client.delete_set(name)
        client.delete_set(label)
        assert client.list_sets() == []


def test_image_vectors_as_numbers_or_base64_give_the_similarity_reward(service, client):
    vectors = dict(zip(REFERENCES, np.random.default_rng(0).normal(size=(120, 5)).astype("f4"), strict=True))
    made = client.create_set(REFERENCES, image_vectors=vectors)
    as_lists = {"references": REFERENCES, "image_vectors": {key: row.tolist() for key, row in vectors.items()}}
    assert post(service, as_lists, "/v1/reference-sets").json()["reference_set"] == made.reference_set
    assert (made.hinge.variant, made.image_vector_size) == ("similarity", 5)

    options = {"rewards": {"hinge": 1}, "reference_set": made.reference_set}
    similarity = rewards_of(client.score(items(9), **options))
    assert similarity != pytest.approx(rewards_of(client.score(items(9), rewards={"hinge": 1})), abs=1e-3)
    inline = [item | {"references": REFERENCES[item["image_id"]]} for item in items(9)]
    assert rewards_of(client.score(inline, **options)) == pytest.approx(similarity, abs=1e-5)

    ranked = client.create_set(TWO_IMAGES, image_vectors={"a": range(5), "b": [1] * 5}, ranked_as=made.reference_set)
    for kept in (made.reference_set, client.info().reference_set):
        with pytest.raises(RequestError, match="409"):
            client.delete_set(kept)
    client.delete_set(ranked.reference_set)
    with pytest.raises(RequestError, match="ranked_as must name"):
        client.create_set(TWO_IMAGES, ranked_as=made.reference_set)


def with_vector(vector):
    return {"references": TWO_IMAGES, "image_vectors": {"a": [1, 2], "b": vector}}


SCORE, SETS, EVALUATE = "/v1/score", "/v1/reference-sets", "/v1/evaluate"
WRONG = [
    (SCORE, {"items": [ITEM, ITEM | {"image_id": "nope"}]}, 422, "Image nope is not in reference set"),
    (SCORE, {"items": [ITEM], "rewards": {"cidr": 1}}, 422, "Did you mean 'cider'?"),
    (SCORE, {"items": [ITEM], "rewards": {"cider": 1e308}}, 422, "rewards.cider"),
    (SCORE, b'{"items": [], "rewards": {"cider": NaN}}', 422, "rewards.cider"),
    (SCORE, {"items": [ITEM], "reference_set": "0" * 32}, 404, "no reference set"),
    (SCORE, {"items": [ITEM], "reference_set": "../secret"}, 404, "name or label"),
    (SCORE, {"items": [ITEM], "scorer_version": 99}, 409, "scorer_version"),
    (SCORE, {"items": [ITEM], "rewards": {"hinge": 1}, "encoder": "gpt2"}, 409, "pins encoder"),
    (SCORE, {"items": [ITEM], "baseline": "group"}, 422, "two captions or more"),
    (SCORE, {"items": [ITEM | {"refs": ["a"]}]}, 422, "items[0].refs: There is no such field"),
    (SCORE, {"items": [ITEM | {"references": ["..."]}]}, 422, "finds no word"),
    (SCORE, {"items": [{"captions": ["a"]}]}, 422, "image_id or references"),
    (SCORE, {"items": [ITEM | {"captions": ["a", "b" * 20_001]}]}, 422, "items[0].captions[1]"),
    (SCORE, {"items": [ITEM | {"captions": ["a"] * 5000}] * 2}, 422, "the limit is 8,192"),
    (SCORE, {"items": [{"captions": ["a"] * 8000, "references": ["a " * 9000] * 2}]}, 413, "Send fewer"),
    (SCORE, b'{"items": ' + b"[" * 100_000, 422, "recursion limit"),
    (SCORE, b'{"items": [{"image_id": "0", "captions": ["\\ud800"]}]}', 422, "Invalid JSON"),
    (SCORE, b"\xff", 422, "Invalid JSON"),
    (SCORE, b" " * (8 * 2**20 + 1), 413, "8 MiB"),
    (SETS, {"references": "/etc/passwd"}, 422, "references"),
    (SETS, {"references": TWO_IMAGES, "hinge": {"encoder": "gpt2"}}, 422, "hinge.encoder: There is no such field"),
    (SETS, {"references": TWO_IMAGES, "hinge": {"variant": "similarity"}}, 422, "image_vectors"),
    (SETS, {"references": TWO_IMAGES, "tokenizer": "os"}, 422, "no tokenizer"),
    (SETS, {"references": {"a": ["a dog"]}}, 422, "always 0"),
    (SETS, {"references": TWO_IMAGES | {"c": ["?"]}}, 422, "'c' have no reference with a word"),
    (SETS, with_vector([1]), 422, "image_vectors.b has 1 numbers"),
    (SETS, with_vector("é"), 422, "not base64"),
    (SETS, with_vector(base64.b64encode(np.float32([1, np.nan])).decode()), 422, "not finite"),
    (EVALUATE, {"predictions": "/etc/passwd"}, 422, "predictions"),
    (EVALUATE, {"predictions": {"0": "a"}, "metrics": ["spice"]}, 422, "too slow to be a reward"),
    ("/v1/openrlhf?rewards=chrf", {"query": [], "prompts": [], "labels": []}, 422, "rewards in the query"),
    ("/v1/openrlhf?reward=chrf:x", {"query": [], "prompts": [], "labels": []}, 422, "rewards.chrf"),
]


@pytest.mark.parametrize(("path", "body", "status", "message"), WRONG, ids=[each[3] for each in WRONG])
def test_a_wrong_request_gets_its_cause_and_fails_alone(service, path, body, status, message):
    answer = post(service, body, path)
    assert (answer.status_code, list(answer.json())) == (status, ["detail"])
    assert message in answer.json()["detail"] and len(answer.text) < 500
    assert post(service, b"\xef\xbb\xbf" + json.dumps({"items": [ITEM]}).encode()).status_code == 200


def test_a_body_with_no_stated_length_has_the_same_limit(service):
    assert post(service, iter([b" " * 2**20] * 9)).status_code == 413


@pytest.mark.parametrize("which", ["service", "bare"])
def test_the_documents_examples_work_as_pasted(request, which):
    service = request.getfixturevalue(which)
    paths = httpx.get(f"{service.url}/openapi.json").json()["paths"]
    for path in (SETS, SCORE, EVALUATE, "/v1/openrlhf"):
        operation = paths[path]["post"]
        query = {each["name"]: each["example"] for each in operation.get("parameters", ()) if "example" in each}
        for example in operation["requestBody"]["content"]["application/json"]["examples"].values():
            post(service, example["value"], path, params=query).raise_for_status()
    for method, operation in paths[SETS + "/{name}"].items():
        httpx.request(method, f"{service.url}{SETS}/{operation['parameters'][0]['example']}").raise_for_status()
    assert "://" not in httpx.get(service.url, follow_redirects=True).raise_for_status().text


def test_metrics_count_by_route_and_not_by_path(service, client):
    def sample(name):
        lines = httpx.get(f"{service.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    before = sample("capcritic_captions_total")
    client.score(items(4), rewards=COMPILED)
    httpx.get(f"{service.url}{SETS}/{'1' * 32}")
    assert sample("capcritic_captions_total") == before + 12
    assert sample('capcritic_requests_total{route="/v1/reference-sets/{name}",status="404"}') >= 1


def test_keys_guard_scoring_and_changes(references_file, tmp_path):
    keys = {"CAPCRITIC_API_KEY": "user", "CAPCRITIC_ADMIN_KEY": "admin"}
    with Service(tmp_path, "--references", references_file, **keys) as service:
        for key, statuses in {"x": (401, 401), "user": (200, 403), "admin": (200, 201)}.items():
            for how in ({"headers": {"Authorization": f"Bearer {key}"}}, {"auth": ("", key)}):
                answers = post(service, {"items": []}, **how), post(service, {"references": TWO_IMAGES}, SETS, **how)
                assert tuple(answer.status_code for answer in answers) == statuses
        statuses = [httpx.get(f"{service.url}/{path}").status_code for path in ("healthz", "readyz", "metrics")]
        assert statuses == [200, 200, 401]
        with RewardClient(service.url, api_key="user") as client, pytest.raises(RequestError, match="ADMIN_KEY"):
            client.delete_set(client.list_sets()[0].reference_set)


def test_another_sites_page_cannot_use_a_server_with_no_key(service):
    rebound = {"Origin": f"http://example.invalid:{service.port}", "Host": f"example.invalid:{service.port}"}
    origins = ({"Origin": service.url}, {"Origin": "https://example.invalid"}, rebound)
    assert [post(service, {"items": []}, headers=each).status_code for each in origins] == [200, 403, 403]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "Set CAPCRITIC_API_KEY, or give --no-auth"),
        (["--port", "{port}"], "Cannot listen"),
        (["--rewards", "cider,hing"], "Did you mean 'hinge'?"),
        (["--references", "absent.json"], "absent.json does not exist"),
        (["--redis", "unix://:secret@/absent.sock"], "Redis at /absent.sock failed"),
        (["--ray", "somewhere"], "HOST:PORT"),
    ],
)
def test_a_wrong_command_does_not_start(service, tmp_path, arguments, message):
    command = [
        *CAPCRITIC,
        "serve",
        "--port=0",
        f"--store={tmp_path}",
        *(a.format(port=service.port) for a in arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert message in done.stderr and "secret" not in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(references_file, tmp_path):
    with Service(tmp_path, "--references", references_file) as service:
        checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
        options = ["--checks", checks, "--max-examples=25", "--seed=0", "--phases=examples,coverage,fuzzing"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json", *options]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "Tested: 11" in done.stdout, done.stdout[-4000:] + done.stderr
