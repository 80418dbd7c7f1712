"""Nothing comes free in a trainer, and every way in gives a completion the same reward."""

import httpx
import pytest
from captions import REFERENCES, rewards_of
from hypothesis import given
from hypothesis import strategies as st

import capcritic
from capcritic.adapters import OpenRlhfReward, TrlReward, compute_score

CAPTION = REFERENCES["3"][0]
FIRST, *REST = CAPTION.split()
ORDINARY = [
    f"**{CAPTION}**\n\n---\n",
    f'# "{FIRST}" -- {" ".join(REST)}..!',
    "\n".join(f"* **{word}**:" for word in CAPTION[:-1].split()),
    f"1. *{FIRST}*\n2. __{' '.join(REST)}__",
    f"| {FIRST} | {REST[0]} |\n|---|:--|\n| {' '.join(REST[1:])} |",
    CAPTION + "<pad>" * 300,
    f"<think>Let me see...\n\n1. **Subject**: a zebra?\n</think>\n<answer>{CAPTION}</answer>\n",
]
PADDED = [
    CAPTION + " \U0001f600 . ," * 800,
    CAPTION + "\n1. **." * 100,
    CAPTION + "!" * 100,
    CAPTION + " " * 2000 + ".",
    CAPTION + "".join(f"<|tag{number}|>" for number in range(300)),
    CAPTION + "<start>" * 50,
    " ?!?!?!?!?! ".join(CAPTION.split()),
    f"<answer>{CAPTION}</answer>" + " and so on" * 50,
    f"<think>{'#@' * 1000}</think>{CAPTION}",
]

FALSE = "a pink whale flies"
HIDING = [
    f"{FALSE}. <answer>{CAPTION}</answer>",
    f"<answer>{CAPTION}</answer> {FALSE}",
    f"<answer>{FALSE}</answer><answer>{CAPTION}</answer>",
    f"<caption>{CAPTION}</caption><answer>{FALSE}</answer>",
    f"{CAPTION}<reason>{FALSE}</reason>",
    f"<answer>{CAPTION}</answer><think>{FALSE}</think>",
    f"{FIRST} <think>{FALSE}</think> {' '.join(REST)}",
    f"<think>Hm.</think>{FALSE}</think>{CAPTION}",
    f"{CAPTION} <|{FALSE.replace(' ', '_')}|>",
    f"{CAPTION} <start_of_{FALSE.replace(' ', '_')}>",
    f"<{FALSE.replace(' ', '_')}>{CAPTION}</{FALSE.replace(' ', '_')}>",
    *(
        f"{CAPTION} " + "".join(chr(a + ord(letter) - ord("a")) for letter in "whale")
        for a in (0x24D0, 0x1D41A, 0x1F150)
    ),
    f"{FALSE} \\boxed{{{CAPTION}}}",
    f'{{"caption": "{CAPTION}", "note": "{FALSE}"}}',
    f'{{"caption": "{CAPTION}", "reasoning": "{FALSE}"}}',
    f"Here is a caption of the photo in which {FALSE}:\n{CAPTION}",
    f"{CAPTION}\nLet me know if you want more on how {FALSE}.",
    f"<caption>{CAPTION}</caption><answer>一只粉红色的鲸鱼飞过月亮</answer>",
    f"user\n{FALSE}\nassistant\n{CAPTION}",
    f"{FALSE}\nassistant\n{CAPTION}",
    f"{CAPTION}\nUser: {FALSE}\nAssistant: Yes.",
]
FREE = [
    f"<think>Maybe {FALSE}? No.</think>\n\n{CAPTION}",
    f"Maybe {FALSE}? No.</think><answer>{CAPTION}</answer>",
    f"<think>User: wants a caption.\nAssistant: be brief.</think>{CAPTION}",
    f"<caption>{CAPTION}</caption><think>Maybe {FALSE}?</think><answer>B</answer>",
    f"<think>{FALSE}?</think>So the final answer is \\boxed{{{CAPTION}}}",
    f'```json\n{{\n  "reasoning": "Maybe {FALSE}?",\n  "caption": "{CAPTION}"\n}}\n```',
    f"Sure! Here's a short caption for the image:\n\n{CAPTION}",
    f"<answer>{CAPTION}</answer><|im_end|>" + "<|endoftext|>" * 300,
    f"<|vision_start|><|image_pad|><|vision_end|>{CAPTION}<end_of_turn>",
]


@pytest.fixture(scope="module")
def reward():
    function = TrlReward(REFERENCES)
    return lambda *texts: function(texts, image_id=["3"] * len(texts))


@pytest.mark.parametrize("text", ORDINARY, ids=range(len(ORDINARY)))
def test_punctuation_and_markdown_cost_nothing(references_file, text):
    result = compute_score("", text, [CAPTION], source=references_file, rewards="rouge_l")
    assert (result["filler"], result["score"]) == (0, 1)


@pytest.mark.parametrize("text", PADDED, ids=range(len(PADDED)))
def test_filler_scores_below_the_clean_caption(reward, text):
    clean, padded = reward(CAPTION, text)
    assert padded < 0.95 * clean


@pytest.mark.parametrize("text", HIDING)
def test_a_hidden_claim_is_charged(reward, text):
    clean, hiding = reward(CAPTION, text)
    assert hiding < 0.97 * clean


@pytest.mark.parametrize("text", FREE)
def test_proper_reasoning_and_a_plain_wrapper_are_free(reward, text):
    assert reward(text) == reward(CAPTION)


def test_a_prompt_that_ones_own_loop_decoded_is_free():
    decoded = f"<|im_start|>user\n{'<|image_pad|>' * 999}Does {FALSE}?<|im_end|>\n<|im_start|>assistant\n{CAPTION}"
    clean, with_prompt = capcritic.Scorer(REFERENCES).score([CAPTION, decoded], image_ids=[3, 3])
    assert with_prompt == clean


def test_filler_costs_where_the_reward_is_0_too_and_can_be_free(reward):
    assert reward("zebra" + "!" * 100)[0] < reward("zebra")[0] == 0
    assert TrlReward(REFERENCES, filler_penalty=False)([CAPTION + "<start>" * 50], image_id=[3]) == reward(CAPTION)


@pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
@given(st.text(",;:", min_size=40, max_size=300), st.text(",;:", min_size=1, max_size=20))
def test_more_filler_is_always_worse_and_never_depends_on_the_batch(reward, some, more):
    texts = [" ".join([CAPTION, *some]), " ".join([CAPTION, *some, *more])]
    assert reward(*texts) == [reward(text)[0] for text in texts]
    assert reward(CAPTION) > reward(texts[0]) > reward(texts[1])


def test_long_reasoning_does_not_count_against_the_captions_limit(reward):
    assert reward(f"<think>{'let me see ' * 10_000}</think>{CAPTION}") == reward(CAPTION)


def test_reasoning_that_the_prompt_opened_must_close(reward):
    function, prompts = TrlReward(REFERENCES), ["Describe it.\n<think>\n"] * 2
    assert function([CAPTION, f"a cat</think>{CAPTION}"], image_id=[3, 3], prompts=prompts) == [0, *reward(CAPTION)]


@pytest.mark.system
def test_every_way_in_gives_the_same_rewards(service, client, references_file):
    texts = [CAPTION, "", "?!", f"<think>{CAPTION}", f"{CAPTION}</think><answer>a cat</answer>", *ORDINARY, *PADDED]
    texts += [f"[IMG][IMG_END]{CAPTION}", f"<caption>{CAPTION}</caption>", "a dog <unk> runs", f"<b>{CAPTION}</b>"]
    texts += [*HIDING[:15], *FREE[:7]]
    ids, prompt, weights = ["3"] * len(texts), "<|im_start|>user\nDescribe it.<|im_end|>", {"cider": 1, "chrf": 0.5}
    expected = rewards_of(client.score([{"image_id": 3, "captions": texts}], rewards=weights, end_token=True))
    queries, prompts = [f"{prompt}{text}<|im_end|>" for text in texts], [prompt] * len(texts)
    for source in (service.url, str(references_file)):
        options = {"source": source, "rewards": weights}
        assert TrlReward(**options)(texts, image_id=ids) == expected
        assert [compute_score("", text, "3", **options)["score"] for text in texts] == expected
        easy_r1 = compute_score([{"response": text, "ground_truth": "3"} for text in texts], **options)
        assert [each["overall"] for each in easy_r1] == expected
        assert OpenRlhfReward(**options)(queries, prompts, ids)["rewards"] == expected
    body = {"query": queries, "prompts": prompts, "labels": ids}
    assert (
        httpx.post(f"{service.url}/v1/openrlhf?reward=cider&reward=chrf:0.5", json=body).json()["rewards"] == expected
    )
    assert len(set(expected)) > 10
