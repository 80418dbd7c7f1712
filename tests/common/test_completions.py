"""The caption inside a completion."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.common.completions import extract_caption, extract_reference_captions
from capcritic.common.completions.reasoning import trailing_reasoning_tag
from capcritic.common.completions.setting import parse_extract_setting
from capcritic.common.errors import SettingError

DOG = "A dog runs."
prose = st.text("ab \n.,狗", max_size=30)


@pytest.mark.parametrize(
    "completion",
    [
        "<think>A cat?</think><answer>A dog runs.</answer>",
        "<THINK>\nA cat?\n</THINK>\n\nA dog runs.",
        "The prompt opened the tag.</think>A dog runs.",
        "<think>I will write <answer>A cat.</answer></think> <answer> A dog runs. </answer>",
        "<think>One.</think><think>Two.</think>A dog runs.",
        "[THINK]A cat?[/THINK]A dog runs.",
        "<|channel|>analysis<|message|>A cat?<|end|><|start|>assistant<|channel|>final<|message|>A dog runs.<|return|>",
        "Here it is: <caption>A dog runs.</caption> I hope that helps.",
        "<caption>A dog runs.</caption><answer>B</answer>",
        "<answer>A cat.</answer> No: <answer>A dog runs.</answer>",
        "<answer>A dog runs.",
        "A dog runs.</answer>",
        "<start> A dog runs. <end>",
        "startseq A dog runs. endseq",
        "[CLS] A dog runs. [SEP] [PAD] [PAD]",
        "[IMG][IMG][IMG_BREAK][IMG][IMG_END]A dog runs.</s>",
        "<|im_start|>assistant\nA dog runs.<|im_end|>",
        "<image>\nA dog<pad>runs.<end_of_utterance>",
    ],
)
def test_the_caption_is_found(completion):
    assert extract_caption(completion).caption == DOG
    assert extract_caption(completion, False).caption == completion


DECODED_PROMPTS = [
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n<|image_pad|>Go.<|im_end|>\n<|im_start|>assistant\n",
    "system\nYou are a helpful assistant.\nuser\nCaption this photo.\nassistant\n",
    "system\nYou are a helpful assistant\nuser\nCaption this photo.\nassistant\n",
    "system\nThink in <think> </think> and answer in <answer> </answer>.\nuser\nGo.\nassistant\n<think>A cat?</think>",
    "user\r\nOne line, please.\r\nassistant\r\n",
    "<|start_header_id|>user<|end_header_id|>\n\n<|image|>Hi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "user\n\nWhat is in this image?assistant\n\n",
    "user \nOne line for itassistant\n",
    "<bos><start_of_turn>user\n<start_of_image>Describe it.<end_of_turn>\n<start_of_turn>model\n",
    "user\n\n\n\nDescribe it.\nmodel\n",
    "<|user|>\n<|image_1|>\nA line for it.<|end|>\n<|assistant|>\n",
    "[INST] <image>\nWhat is shown? [/INST] ",
    "USER: <image>\nDescribe it. ASSISTANT: ",
    "ER:  \nWhat are these? ASSISTANT: ",
    "A chat between a curious user and an assistant. USER: Hi ASSISTANT: ",
    "User:<image>Can you describe it?<end_of_utterance>\nAssistant: ",
    "User: A cow?\nAssistant: A cow grazes.\nUser: And this?\nAssistant: ",
    "### Human: Describe it.\n### Assistant: ",
    "Below is an instruction.\n\n### Instruction:\nDescribe it.\n\n### Response:\n",
    "Describe the image.\nassistant\n",
    "Assistant: ",
    "Question: what is shown? Answer: ",
    "<image><image><bos>caption en\n",
    "describe en\n",
    "[gMASK]<sop><|user|>\nOne line.<|assistant|>\n",
    "<BOS_TOKEN><|START_OF_TURN_TOKEN|><|USER_TOKEN|>One line.<|END_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
    "<image>\n\nQuestion: What is it?\n\nAnswer: ",
]
WRAPPERS = [
    "\\boxed{%s}",
    "<think>\\boxed{A cat sits.}</think>So the answer is $\\boxed{\\text{%s}}$.",
    "<answer>\\boxed{%s}</answer>",
    "\\boxed{%s",
    "<output>%s</output>",
    "<analysis>A cat?</analysis><final_answer>%s</final_answer>",
    "<|begin_of_box|>%s<|end_of_box|>",
    "[ANSWER] %s [/ANSWER]",
    "<alt_text>%s</alt_text>",
    '{"caption": "%s"}',
    '{"caption": "%s"}<|im_end|>',
    '```json\n{\n  "reasoning": "A cat?",\n  "objects": ["dog", "lawn"],\n  "Caption": "%s",\n  "score": 1\n}\n```',
    'Here is the JSON that you asked for:\n\n```json\n[{"image_description": "%s"}]\n```\nAnything else?',
    "{'<DETAILED_CAPTION>': '%s'}",
    '{"caption": "%s',
    '{"result": {"text": ["%s"]}}',
    "```\n%s\n```",
    "b'%s'",
    "Caption: %s",
    "**Caption:** %s",
    "**Final answer: %s**",
    "### Image description\n\n%s",
    "Sure! %s",
    "I'd be happy to help! %s",
    "Sure, I can describe the image. %s",
    "Great photo! Here's a caption:\n\n> %s\n\nFeel free to ask for another!",
    "Looking closely, I see a tail.\n\nFinal answer: %s",
    "analysisWe need a caption.assistantfinal%s",
    "Certainly! Here\u2019s a concise caption for your holiday photo:\n\n%s",
    "Here is a detailed description of the image.\n\n%s",
    'Okay, here\'s what I see:\n\n**"%s"**\n\nLet me know if you would like another!',
    "A possible caption for this image could be: %s",
    "%s\nUser: And the cat?\nAssistant: A cat sleeps.",
    "%s<|im_end|>\n<|im_start|>user\nMore.",
]
OWN_WORDS = [
    'A sign reads "SHOP ASSISTANT: apply within".',
    "A dental assistant\nholds a mirror.",
    "A fashion shoot.\nmodel\nin a red dress",
    "Here is a picture of a menu: soup, salad and bread.",
    "A slide explains the <output> element of HTML.",
    "A code editor shows <output>42</output> in green.",
    'This is a photo with the caption: "Summer in Rome".',
    "A screenshot of a chat. User: hello. Assistant: hi, how can I help?",
    "A flyer with a dog.\nFeel free to call us.",
    "I can see a dog. It is happy to be out.",
    "A clock shows 10:30.",
    "A poster with the caption: Vote now.",
    "**Foreground:** a dog.\n\n**Background:** a hill.",
    "A worksheet ends on \\boxed{42}, in red ink.",
    "A screen shows this code:\n```python\nprint(1)\n```\nIt is dark.",
    "Sure-footed goats climb a wall.",
    '{"short_caption": "A dog.", "long_caption": "A dog runs."}',
]


@pytest.mark.parametrize("prompt", DECODED_PROMPTS)
def test_a_decoded_prompt_is_cut(prompt):
    assert extract_caption(prompt + DOG).caption == DOG
    assert extract_caption(prompt).caption == ""


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_is_cut(wrapper):
    assert extract_caption(wrapper % DOG).caption == DOG


@given(
    st.sampled_from(DECODED_PROMPTS[:6]), st.sampled_from(WRAPPERS[:-2]), st.sampled_from(["", "<think>Hm.</think>"])
)
def test_prompts_reasoning_and_wrappers_are_cut_together(prompt, wrapper, reasoning):
    assert extract_caption(prompt + reasoning + wrapper % DOG).caption == DOG


@given(st.text('ab "\\\n{},:狗', min_size=1, max_size=30), st.booleans())
def test_a_json_answer_gives_back_the_text_that_was_dumped(text, as_ascii):
    caption = f"A {text} dog"
    assert extract_caption(json.dumps({"caption": caption, "id": "1"}, ensure_ascii=as_ascii)).caption == caption


@pytest.mark.parametrize("text", OWN_WORDS)
def test_a_captions_own_words_stay(text):
    assert extract_caption(text).caption == text


def test_the_tags_setting_cuts_only_reasoning_answer_tags_and_markers():
    assert extract_caption(f"<think>A cat?</think><answer>Caption: {DOG}</s>", "tags").caption == f"Caption: {DOG}"
    assert extract_caption(f"USER: Hi ASSISTANT: {DOG}", "tags").caption == f"USER: Hi ASSISTANT: {DOG}"


@pytest.mark.parametrize(
    "text", ["a <unk> runs", "2 < 3 and 5 > 4", "A sign says [sic].", "A sequoia  tree ", "<b>Hi</b>"]
)
def test_a_captions_own_brackets_stay(text):
    assert extract_caption(text).caption == text


@pytest.mark.parametrize("completion", ["<think>A dog runs.", "A dog.<think>", "<think><answer>A dog runs.</answer>"])
def test_reasoning_that_never_closes_is_an_empty_caption(completion):
    found = extract_caption(completion)
    assert (found.caption, found.unfinished) == ("", True)


def test_only_a_prompts_last_tag_opens_reasoning():
    assert trailing_reasoning_tag("Describe it.<|im_start|>assistant\n<think>\n") == "<think>"
    assert trailing_reasoning_tag("Reason in <think> tags.") == trailing_reasoning_tag("<think>\n\n</think>\n\n") == ""


@given(prose, prose)
def test_reasoning_never_changes_the_caption(reasoning, caption):
    for template in ("<think>{}</think>{}", "{}</think><answer>{}</answer>", "<think>{}</think><caption>{}"):
        assert extract_caption(template.format(reasoning, caption)).caption == caption.strip()


def test_a_pattern_gives_its_last_matchs_first_group():
    pattern = r"Caption: *([^\n]+)"
    assert extract_caption(f"<think>Caption: A cow.</think>Caption: A cat.\nCaption: {DOG}</s>", pattern).caption == DOG
    assert extract_caption(f"<think>{DOG}</think>B", "<think>(.*)</think>").caption == DOG
    assert extract_caption(DOG, pattern).unfinished


@pytest.mark.parametrize("pattern", ["(", "", "((a{100}){100}){100}", "a" * 501])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(SettingError, match="extract"):
        parse_extract_setting(pattern)


def test_a_pattern_that_backtracks_without_end_is_stopped():
    with pytest.raises(SettingError, match="takes too long"):
        extract_caption("a" * 200, r"^(a|aa)+\1\d")


def test_references_lose_their_markers_whatever_the_pattern():
    references = ["<start> A dog runs. <end>", "[PAD]", " "]
    assert extract_reference_captions(references) == extract_reference_captions(references, "x(y)") == [DOG]
    assert extract_reference_captions(references, False) == references[:2]
