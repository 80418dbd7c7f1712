"""A user's function may be async, return parts, and ask for the prompt or any column, through every interface."""

import asyncio
import json
import shutil
import sys
from functools import partial

import every_member
import httpx
import pytest
from every_member import on_topic
from runs import metrics, train
from servers import Service
from tiny_chat import save_chat_model

import capcritic
from capcritic.adapters import OpenRlhfReward, SwiftReward, TrlReward, compute_score
from capcritic.client import RequestError, RewardClient
from capcritic.common.deadline import Deadline
from capcritic.common.errors import DataError, DeadlineError, RewardError

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
NAME = "every_member:on_topic"
RECORDS = [
    {"image_id": "1", "caption": "a dog runs", "topic": "dog", "prompt": "Say."},
    {"image_id": "2", "caption": "a cat sleeps", "topic": "cat", "prompt": "Describe."},
]


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    """A current folder that has the user's module, and `RECORDS` as data.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(every_member.__file__, tmp_path)
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return tmp_path


def test_scorer_takes_columns_from_the_call_or_from_its_references():
    columns = {"topic": ["dog", "cat"], "unused": None}
    details = capcritic.Scorer(rewards=on_topic).details(["a dog"] * 2, prompts=["Hi", "Hello"], columns=columns)
    assert details.rewards == [1.02, 0.05]
    assert details.components == {NAME: [1.02, 0.05], f"{NAME}.named": [1, 0], f"{NAME}.prompt": [0.02, 0.05]}

    scorer = capcritic.Scorer(RECORDS, on_topic)
    assert scorer.score(["a dog"] * 2, image_ids=[1, 2]) == [1.04, 0.09]
    assert scorer.score(["a dog"], image_ids=[2], columns={"topic": ["dog"]}) == [1.09]
    with pytest.raises(RequestError, match="asks for the column 'topic'"):
        capcritic.Scorer({1: "a dog", 2: "a cat"}, on_topic).score(["a"], image_ids=[1], prompts=["Hi"])
    with pytest.raises(RequestError, match=r"columns\['topic'\] must be a list with an entry for each caption"):
        scorer.score(["a"], image_ids=[1], columns={"topic": "dog"})


def test_columns_do_not_split_an_images_group():
    scorer = capcritic.Scorer(RECORDS, on_topic)
    call = {"image_ids": [1, 1], "columns": {"topic": ["dog", "cat"]}}
    assert scorer.details(["a dog"] * 2, baseline="leave-one-out", **call).advantages == pytest.approx([1, -1])
    assert scorer.details(["a dog"] * 2, baseline_captions=["dog"] * 2, **call).advantages == pytest.approx([0, -1])


def test_evaluate_reads_the_columns_with_the_references():
    result = capcritic.evaluate({1: "a dog", 2: "a dog"}, RECORDS, metrics=on_topic)
    assert result.scores == pytest.approx({NAME: 0.565, f"{NAME}.named": 0.5, f"{NAME}.prompt": 0.065})
    with pytest.raises(DataError, match="prompt"):
        capcritic.evaluate({1: "a dog", 2: "a dog"}, {1: "a dog", 2: "a cat"}, metrics=on_topic)


@pytest.mark.parametrize(
    ("result", "reward", "parts"),
    [
        ({"a": [1], "b": [2]}, 3, {"a": [1], "b": [2]}),
        ({"score": [5], "b": [2]}, 5, {"b": [2]}),
        ([{"Overall": 5, "format": True}], 5, {"format": [1]}),
    ],
)
def test_a_dict_gives_its_named_reward_or_else_the_sum(result, reward, parts):
    details = capcritic.Scorer(rewards=lambda captions: result).details(["a dog"])
    assert details.rewards == [reward]
    assert {name.rpartition(".")[2]: values for name, values in list(details.components.items())[1:]} == parts


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"score": [1, 1], "total": [2, 2]}, "Only one can be the reward"),
        ({"a": [1, float("nan")]}, r"\.a gave nan"),
        ([{"a": 1}, {"b": 1}], "the same parts for each caption"),
        ({}, "a list of 2 numbers"),
    ],
)
def test_a_faulty_dict_is_an_error(result, message):
    with pytest.raises(RewardError, match=message):
        capcritic.Scorer(rewards=lambda captions: result).score(["a dog", "a cat"])


def test_a_parameter_with_a_default_is_no_column():
    def scaled(captions, scale=1, topic=None):
        return [scale * (topic is None)] * len(captions)

    assert capcritic.Scorer(RECORDS, partial(scaled, scale=3)).score(["a"], image_ids=[1]) == [3]


def test_async_functions_share_one_loop_and_work_inside_another():
    loops = set()

    async def one(captions):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [1] * len(captions)

    scorer = capcritic.Scorer(rewards=one)

    async def as_in_a_notebook():
        return scorer.score(["a"])

    assert scorer.score(["a"]) == asyncio.run(as_in_a_notebook()) == scorer.submit(["a"]).result().rewards == [1]
    assert len(loops) == 1


def test_an_async_function_that_fails_or_hangs_is_an_error():
    async def faulty(captions):
        if captions == ["hang"]:
            await asyncio.sleep(3600)
        raise SystemExit(3) if captions == ["exit"] else TimeoutError("the judge is down")

    scorer = capcritic.Scorer(rewards=faulty)
    with pytest.raises(RewardError, match=r"(?s)faulty failed.*in faulty.*SystemExit: 3"):
        scorer.score(["exit"])
    with pytest.raises(RewardError, match="TimeoutError: the judge is down"):
        scorer.score(["wait"])
    with pytest.raises(DeadlineError), Deadline(0.2).applied():
        scorer.score(["hang"])


def assert_each_adapter_passes_columns(source):
    options = {"rewards": {NAME: 1}}
    conversation = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    row = {"image_id": ["2"], "topic": ["dog"], "unused": [object()]}
    assert TrlReward(source, **options)(["a dog"], prompts=[conversation], **row) == [1.05]
    assert TrlReward(source, **options)(["a cat"], prompts=["Hi"], image_id=["2"]) == [1.02]
    assert SwiftReward(source, **options)(["a dog"], messages=[conversation], **row) == [1.05]

    verl = compute_score("coco", "a dog", "2", {"topic": "dog", "question": "Hello"}, source=source, **options)
    assert (verl["score"], verl[f"{NAME}.named"]) == (1.05, 1)
    easy_r1 = compute_score({"response": "a dog", "ground_truth": "2", "topic": "dog"}, source=source, **options)
    assert easy_r1["overall"] == 1.09

    label = {"image_id": "2", "topic": "dog"}
    assert OpenRlhfReward(source, **options)(["Hello a dog"], ["Hello"], [label])["rewards"] == 1.05


def test_in_the_adapters(working_folder):
    assert_each_adapter_passes_columns("data.jsonl")


def test_over_http(working_folder):
    with Service(working_folder, f"--rewards={NAME}", "--references=data.jsonl") as service:

        def post(item, **fields):
            return httpx.post(f"{service.url}/v1/score", json={"items": [item], "rewards": {NAME: 1}, **fields})

        in_the_set = {"image_id": "1", "captions": ["a dog"]}
        assert post(in_the_set).json()["items"][0]["rewards"] == [1.04]
        complete = {"captions": ["a cat"], "prompts": ["Hi"], "columns": {"topic": ["cat"]}}
        assert post(complete).json()["items"][0]["rewards"] == [1.02]
        for item, cause in [({"prompts": None}, "asks for the prompt"), ({"columns": {"topic": []}}, "0 values")]:
            answer = post(complete | item)
            assert (answer.status_code, cause in answer.text) == (422, True)

        body = {"query": ["Hello a dog"], "prompts": ["Hello"], "labels": [{"image_id": "2", "topic": "dog"}]}
        assert httpx.post(f"{service.url}/v1/openrlhf?reward={NAME}", json=body).json()["rewards"] == 1.05
        assert_each_adapter_passes_columns(service.url)

        with RewardClient(service.url) as client:
            assert client.evaluate({1: "a dog", 2: "a dog"}, metrics=[NAME]).scores[f"{NAME}.named"] == 0.5
            changed = [record | {"topic": "cat"} for record in RECORDS]
            uploaded = client.create_set(changed, columns=["topic", "prompt"]).reference_set
        service.kill()
        service.start()
        assert post(in_the_set, reference_set=uploaded).json()["items"][0]["rewards"] == [0.04]


@pytest.mark.parametrize("backend", ["inline", pytest.param("ray", marks=pytest.mark.system)])
def test_in_train(working_folder, scenes, finished_run, backend):
    records = [json.loads(line) for line in scenes.read_text().splitlines()]
    data = working_folder / "scenes.jsonl"
    flags = [f"--from={finished_run}/models/xe", f"--images={scenes.parent}", f"--reward={NAME}", "rl.steps=2"]

    data.write_text("\n".join(json.dumps(record | {"prompt": "Hello"}) for record in records))
    with pytest.raises(DataError, match="'topic'"):
        train(data, working_folder / "run", *flags)

    data.write_text("\n".join(json.dumps(record | {"prompt": "Hello", "topic": "a"}) for record in records))
    train(data, working_folder / "run", *flags, rewards=backend)
    step = next(line for line in metrics(working_folder / "run") if "reward" in line)
    assert step[f"reward_{NAME}.prompt"] == pytest.approx(0.05)
    assert step[f"reward_{NAME}.named"] > 0.5


def test_in_train_a_chat_models_prompt_is_the_one_that_it_was_given(scenes, tmp_path):
    seen = set()

    def remember(captions, prompts):
        seen.update(prompts)
        return [0] * len(captions)

    settings = {"model.prompt": "Say it.", "rl.steps": 1, "decoding.max_length": 4, "report.rewards": []}
    options = {"model": str(save_chat_model(tmp_path / "chat", "smolvlm")), "backend": "inline", "skip_xe": True}
    capcritic.train(scenes, out=tmp_path / "run", rewards=remember, settings=settings, device="cpu", **options)
    assert seen == {"Say it."}
