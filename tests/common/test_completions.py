"""The caption inside a completion."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcritic.common.completions import bare_references, caption_in, extract_setting, opened_by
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
    assert caption_in(completion).caption == DOG
    assert caption_in(completion, False).caption == completion


@pytest.mark.parametrize(
    "text", ["a <unk> runs", "2 < 3 and 5 > 4", "A sign says [sic].", "A sequoia  tree ", "<b>Hi</b>"]
)
def test_a_captions_own_brackets_stay(text):
    assert caption_in(text).caption == text


@pytest.mark.parametrize("completion", ["<think>A dog runs.", "A dog.<think>", "<think><answer>A dog runs.</answer>"])
def test_reasoning_that_never_closes_is_an_empty_caption(completion):
    found = caption_in(completion)
    assert (found.caption, found.unfinished) == ("", True)


def test_only_a_prompts_last_tag_opens_reasoning():
    assert opened_by("Describe it.<|im_start|>assistant\n<think>\n") == "<think>"
    assert opened_by("Reason in <think> tags.") == opened_by("<think>\n\n</think>\n\n") == ""


@given(prose, prose)
def test_reasoning_never_changes_the_caption(reasoning, caption):
    for template in ("<think>{}</think>{}", "{}</think><answer>{}</answer>", "<think>{}</think><caption>{}"):
        assert caption_in(template.format(reasoning, caption)).caption == caption.strip()


def test_a_pattern_gives_its_last_matchs_first_group():
    pattern = r"Caption: *([^\n]+)"
    assert caption_in(f"<think>Caption: A cow.</think>Caption: A cat.\nCaption: {DOG}</s>", pattern).caption == DOG
    assert caption_in(f"<think>{DOG}</think>B", "<think>(.*)</think>").caption == DOG
    assert caption_in(DOG, pattern).unfinished


@pytest.mark.parametrize("pattern", ["(", "", "((a{100}){100}){100}", "a" * 501])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(SettingError, match="extract"):
        extract_setting(pattern)


def test_a_pattern_that_backtracks_without_end_is_stopped():
    with pytest.raises(SettingError, match="takes too long"):
        caption_in("a" * 200, r"^(a|aa)+\1\d")


def test_references_lose_their_markers_whatever_the_pattern():
    references = ["<start> A dog runs. <end>", "[PAD]", " "]
    assert bare_references(references) == bare_references(references, "x(y)") == [DOG]
    assert bare_references(references, False) == references[:2]
