"""The adapters, called by the trainers' own code where that matters."""

import asyncio
import json
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from captions import REFERENCES, rewards_of
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from servers import Service

import capcritic
from capcritic.adapters import OpenRlhfReward, SwiftReward, TrlReward, compute_score, compute_score_batch
from capcritic.client import DeadlineError, RequestError
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS
from capcritic.reward_server.adapters.openrlhf import parse_openrlhf_queries

IDS = ["3", "3", "4"]
TEXTS = [REFERENCES["3"][0].lower().rstrip("."), "a red dog", REFERENCES["4"][1].lower().rstrip(".")]
PROMPT = "the big dog runs next to the small red cat on the left of a blue square"


@pytest.fixture(scope="module")
def tokenizer(text_encoder):
    return transformers.AutoTokenizer.from_pretrained(text_encoder, eos_token="[SEP]")


def direct(client, ids=IDS, texts=TEXTS, ended=None, **options):
    rows = zip(ids, texts, ended or [True] * len(ids), strict=True)
    items = [{"image_id": image, "captions": [text], "ended": [end]} for image, text, end in rows]
    return rewards_of(client.score(items, end_token=True, **options))


@pytest.mark.parametrize("where", ["local", "remote"])
def test_every_form_of_completion_and_truth_scores_alike(service, client, references_file, text_encoder, where):
    rewards = {"cider": 1, "hinge": 2}
    local = {"source": str(references_file), "hinge": {"encoder": text_encoder, "layers": 2}}
    options = {"rewards": rewards} | (local if where == "local" else {"source": service.url})
    expected = pytest.approx(direct(client, rewards=rewards), abs=2e-5)
    reward = pickle.loads(pickle.dumps(TrlReward(**options)))
    said = [[{"role": "assistant", "content": text}] for text in TEXTS]
    in_parts = [[{"role": "assistant", "content": [{"type": "text", "text": t}]}, {"role": "tool"}] for t in TEXTS]
    for completions in (TEXTS, said, in_parts):
        assert reward(prompts=["?"] * 3, completions=completions, image_id=[*map(int, IDS)], state=None) == expected
    references = [REFERENCES[image] for image in IDS]
    assert TrlReward(references_column="truth", **options)(completions=TEXTS, truth=references) == expected
    for truths in (np.array(IDS).astype(int), [np.array(each, object) for each in references]):
        assert [each["score"] for each in compute_score_batch([""] * 3, TEXTS, truths, **options)] == expected


def test_empty_and_overlong_completions_are_flagged_and_spoil_nothing(service, client):
    logged, reward = {}, TrlReward(service.url, rewards={"cider": 1, "ending_penalty": 1}, name="r")
    completions = ["", " ?! ", TEXTS[0] * 20_000, f"{TEXTS[0]} \ud800"]
    *flagged, good = reward(completions=completions, image_id=["3"] * 4, log_metric=logged.__setitem__)
    assert (flagged, logged["rewards/r/empty"], logged["rewards/r/too_long"]) == ([-1] * 3, 0.5, 0.25)
    assert [good] == direct(client, ["3"], TEXTS[:1], rewards={"cider": 1, "ending_penalty": 1})
    assert len(reward(completions=["a" * 19_000] * 500, image_id=["3"] * 500)) == 500


def test_a_weak_signal_is_reported_across_single_calls(service):
    with pytest.warns(capcritic.CapcriticWarning, match="100% got a reward of 0 or nearly, and 100% of their groups"):
        results = [compute_score("", "zebra", number // 4, source=service.url, wait=99) for number in range(64)]
    zeros = dict.fromkeys(("score", "cider", "filler", "empty", "too_long", "extracted", "unfinished"), 0)
    assert results[-1] == zeros | {"zero_reward": 1, "tied_groups": 1}


def test_rewards_that_length_has_crushed_are_a_weak_signal_too():
    texts = [f"{TEXTS[0]} {'zebra ' * (30 + number % 4)}" for number in range(64)]
    with pytest.warns(capcritic.CapcriticWarning, match="100% got a reward of 0 or nearly, and 100% of their groups"):
        rewards = TrlReward(REFERENCES)(texts, image_id=[3] * 64)
    assert min(rewards) > 0 and len(set(rewards)) == 4


def test_failures_are_errors_and_a_restart_with_another_default_changes_no_reward(references_file, tmp_path):
    with Service(tmp_path, "--references", references_file) as service:
        reward = TrlReward(service.url, wait=2)
        before = reward(completions=TEXTS, image_id=IDS)
        with pytest.raises(RequestError, match="Image a dog is not in"):
            compute_score("", "a dog", "a dog", source=service.url)
        with pytest.raises(RequestError, match="no column 'image_id'"):
            reward(completions=TEXTS, id=IDS)
        service.kill()
        with pytest.raises(DeadlineError, match="failed for 2 seconds"):
            reward(completions=TEXTS, image_id=IDS)
        references = tmp_path / "other.json"
        references.write_text(json.dumps({image: ["other"] for image in REFERENCES}))
        service.command[-1] = str(references)
        service.start()
        assert reward(completions=TEXTS, image_id=IDS) == before != TrlReward(service.url)(TEXTS, image_id=IDS)


def test_trls_grpo_trainer_takes_steps(service, client, tokenizer, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    end_ids = [tokenizer.eos_token_id, tokenizer.mask_token_id]  # As Gemma has one for the end of a turn too.
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=end_ids, **sizes)
    model, calls, last_ids = transformers.LlamaForCausalLM(config), [], set()
    before = model.lm_head.weight.clone()

    def watch(completions, completion_ids, image_id, **_):
        calls.append((image_id, completions, [ids[-1] in end_ids for ids in completion_ids]))
        last_ids.update(ids[-1] for ids in completion_ids)
        return [0] * len(completions)

    steps = {"max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 16, "num_generations": 4}
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=[TrlReward(service.url, eos_token_id=tokenizer.eos_token_id), watch],
        args=trl.GRPOConfig(str(tmp_path), max_completion_length=12, use_cpu=True, bf16=False, report_to=[], **steps),
        train_dataset=datasets.Dataset.from_list([{"prompt": "the dog", "image_id": image} for image in range(12)]),
        processing_class=tokenizer,
    )
    trainer.train()
    logs = trainer.state.log_history[:3]
    assert [log["rewards/cider/mean"] for log in logs] == pytest.approx([np.mean(direct(client, *c)) for c in calls])
    assert logs[0]["rewards/cider/mean"] > 0 and "rewards/cider/tied_groups" in logs[0]
    assert {end for *_, ended in calls for end in ended} == {True, False} and last_ids > set(end_ids)
    assert not torch.equal(model.lm_head.weight, before)


def test_reasoning_that_trls_chat_template_opens_must_close(text_encoder, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_encoder, eos_token="[SEP]")
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<think>", "</think>"]}
    )  # So TRL's decoding drops them.
    tokenizer.chat_template = "{{ messages[0].content }} {% if think %}<think>\n{% endif %}"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    prompts = [[{"role": "user", "content": "the dog"}]] * 2
    written = [TEXTS[0], f"the red cat </think> {TEXTS[0]}"]
    token_ids = [[*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id] for text in written]
    completions = [[{"role": "assistant", "content": tokenizer.decode(ids, True)}] for ids in token_ids]

    def rewards(think):
        trainer = trl.GRPOTrainer(
            transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)),
            reward_funcs=TrlReward(REFERENCES),
            args=trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, chat_template_kwargs={"think": think}),
            train_dataset=datasets.Dataset.from_list([{"prompt": prompts[0], "image_id": 3}]),
            processing_class=tokenizer,
        )
        return trainer._calculate_rewards([{"image_id": 3}] * 2, prompts, completions, token_ids)[:, 0].tolist()

    (bare,) = TrlReward(REFERENCES)(TEXTS[:1], image_id=[3])
    assert rewards(think=True) == pytest.approx([0, bare])
    assert rewards(think=False)[0] == pytest.approx(bare)


def test_the_chat_template_is_applied_once_for_each_distinct_prompt():
    rendered_requests = []

    class Processor:
        def apply_chat_template(self, messages, **_):
            request = messages[0]["content"][1]["text"]
            rendered_requests.append(request)
            return "<think>" if request == "Think." else request

    class Trainer:
        processing_class = Processor()

        def log_metric(self, name, value):
            pass

    prompts = []
    for request in ["Describe.", "Describe.", "Think.", "Think."]:
        # A data set decodes the photo again for each row, so the copies of a prompt hold different objects.
        content = [{"type": "image", "image": Image.new("RGB", (2, 2))}, {"type": "text", "text": request}]
        prompts.append([{"role": "user", "content": content}])

    reward = TrlReward(REFERENCES)
    (expected,) = reward(TEXTS[:1], image_id=[3])
    rewards = reward(TEXTS[:1] * 4, image_id=[3] * 4, prompts=prompts, log_metric=Trainer().log_metric)

    assert rendered_requests == ["Describe.", "Think."]
    assert rewards == [expected, expected, 0, 0]


def test_reasoning_that_a_prefilled_message_opens_must_close():
    prompts = [[{"role": "user", "content": "Go."}, {"role": "assistant", "content": "<think>\n"}]] * 2
    reward = TrlReward(REFERENCES)
    (bare,) = reward(TEXTS[:1], image_id=[3])
    assert reward([TEXTS[0], f"a cat</think>{TEXTS[0]}"], image_id=[3, 3], prompts=prompts) == [0, bare]


@pytest.mark.parametrize("known_by", ["image_id", "images"])
def test_ms_swifts_own_code_builds_the_reward_and_gets_the_right_answers(client, monkeypatch, known_by):
    pytest.importorskip("swift")
    from swift.rewards import orms
    from swift.rl_core.data import GRPOSample
    from swift.rl_core.grpo_algorithm import compute_rewards_per_func
    from swift.rlhf_trainers.utils import resolve_reward_funcs

    references = {f"{image}.jpg": texts for image, texts in REFERENCES.items()}
    monkeypatch.setitem(orms, "caption", partial(SwiftReward, references))
    functions, _ = resolve_reward_funcs(["caption"], args=SimpleNamespace())
    samples = []
    for image, text, reason in zip(IDS, TEXTS, ("length", "stop", "stop"), strict=True):
        messages = [{"role": "user", "content": "<image>Caption it."}, {"role": "assistant", "content": text}]
        cell = f"{image}.jpg" if known_by == "image_id" else [{"bytes": None, "path": f"/data/{image}.jpg"}]
        samples.append(GRPOSample.from_row({"messages": messages, known_by: cell, "finish_reason": reason}))
    rewards = compute_rewards_per_func(samples, functions, None, torch.device("cpu"))[:, 0].tolist()
    assert rewards == pytest.approx(direct(client, ended=[False, True, True]))
    assert rewards != pytest.approx(direct(client))


@pytest.mark.parametrize("manager", ["naive", "dapo"])
def test_the_reward_managers_of_verls_trainer_get_the_right_answers(service, client, tokenizer, manager):
    verl = pytest.importorskip("verl")
    from omegaconf import OmegaConf
    from verl.trainer.ppo.reward import load_reward_manager

    rewards = {"cider": 1, "chrf": 0.5}
    custom = {"path": "pkg://capcritic.adapters", "name": "compute_score"}
    custom["reward_kwargs"] = {"source": service.url, "rewards": rewards}
    settings = {"custom_reward_function": custom, "reward_manager": {"source": "register", "name": manager}}
    prompts, responses = (tokenizer(each, padding=True, return_tensors="pt") for each in ([PROMPT] * 3, TEXTS))
    mask = torch.cat([prompts.attention_mask, responses.attention_mask], 1)
    truths = [{"ground_truth": truth} for truth in ("3", REFERENCES["3"], 4)]
    batch = verl.DataProto.from_dict(
        {"prompts": prompts.input_ids, "responses": responses.input_ids, "attention_mask": mask},
        {"reward_model": np.array(truths), "data_source": np.array(["captions"] * 3, object)},
    )

    async def score_all():
        loaded = load_reward_manager(OmegaConf.create({"reward": settings}), tokenizer)
        return await asyncio.gather(*(loaded.run_single(batch[row : row + 1]) for row in range(len(batch))))

    results = asyncio.run(score_all())
    assert [each["reward_score"] for each in results] == direct(client, rewards=rewards)
    assert [each["reward_extra_info"]["cider"] for each in results] == direct(client)


@pytest.mark.parametrize("how", ["route", "file"])
def test_openrlhfs_executor_gets_the_right_answers(service, client, tokenizer, tmp_path, how):
    pytest.importorskip("openrlhf")
    from openrlhf.utils.agent import SingleTurnAgentExecutor

    rewards, file = {"cider": 1, "chrf": 0.5}, tmp_path / "reward.py"
    file.write_text(
        f"from capcritic.adapters import *\nreward_func = OpenRlhfReward({service.url!r}, rewards={rewards})"
    )
    executor = SingleTurnAgentExecutor(
        f"{service.url}/v1/openrlhf?reward=cider&reward=chrf:0.5" if how == "route" else str(file)
    )

    def roll_out(text, label, ended, max_length):
        async def generate(*_, **__):  # In vLLM's place.
            ids = tokenizer(text, add_special_tokens=False).input_ids + [tokenizer.eos_token_id] * ended
            return SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, finish_reason="", logprobs=None)])

        sampling, engine = SimpleNamespace(max_tokens=20, logprobs=None), SimpleNamespace(generate=generate)
        return asyncio.run(executor.execute(PROMPT, label, sampling, max_length, tokenizer, engine))

    ended = [True, True, False]
    # With the last length, OpenRLHF cuts the start off the prompt.
    outputs = [*map(roll_out, TEXTS, ("3", REFERENCES["3"], 4), ended, (99, 99, 32))]
    assert [each["reward"] for each in outputs] == direct(client, ended=ended, rewards=rewards)
    assert [each["extra_logs"]["cider"] for each in outputs] == direct(client, ended=ended)


@given(st.text("ab \n.狗", max_size=40), st.text("ab .狗", max_size=20), st.sampled_from(["<|im_end|>", "</s>\n", ""]))
def test_the_prompt_is_never_scored(words, response, end):
    prompt = f"<|im_start|>user\n<|image_pad|>{words}<|im_end|>\n<|im_start|>assistant\n"
    query = f"<s> {prompt.replace('<|image_pad|>', '<|image_pad|>' * 9)}{response}{end}"
    (completion,) = parse_openrlhf_queries([query], [prompt], ["0"], "ids", DEFAULT_READ_OPTIONS)
    assert completion.item.captions[0].split() == response.split()
    assert completion.item.ended == [bool(end)]


def test_openrlhf_batches_may_be_empty_and_a_foreign_query_is_an_error(service):
    reward = OpenRlhfReward(service.url, labels="references", rewards="rouge_l")
    assert reward([], [], []) == {"rewards": [], "scores": [], "extra_logs": {}}
    assert reward(["Q: a dog</s>", "Q: a cat</s>"], ["Q:"] * 2, ["A dog."] * 2)["rewards"] == pytest.approx([1, 2 / 3])
    with pytest.raises(RequestError, match="does not start with its prompt"):
        reward(["a dog"], ["Describe it."], ["a dog"])
