"""Extracts the caption from a model's completion. docs/data.md lists what is removed.

The prompt is removed first, then the reasoning, then any further chat turns, and last the wrappers around the answer.
In this package, a *marker* is a special token that decoding left in the text, such as `</s>`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from capcritic.common.completions.json_answers import parse_json_caption_list
from capcritic.common.completions.markers import find_markers, may_contain_markers, remove_markers
from capcritic.common.completions.reasoning import GPT_OSS_FINAL_WORD, split_reasoning, split_think_tags
from capcritic.common.completions.setting import TAGS, Extract, cut_by_pattern, is_pattern, pattern_has_think_tag
from capcritic.common.completions.turns import cut_first_answer, cut_last_answer, split_prompt
from capcritic.common.completions.wrappers import INTERJECTIONS, cut_any_answer_tag, cut_standard_tag, remove_wrappers
from capcritic.common.deadline import check_deadline

MAX_COMPLETION_CHARACTERS = 500_000

# Any text from which something can be removed either passes `may_contain_markers` or contains one of these.
_WRAPPER_HINTS = (":", "\n", "{", "`", "b'", 'b"', GPT_OSS_FINAL_WORD, "happy to", *INTERJECTIONS)


class Extracted(NamedTuple):
    """A completion, divided into its caption and the text that was removed."""

    caption: str
    caption_with_markers: str
    """The caption with its markers still in it."""
    context: str = ""
    """The prompt and the reasoning, which a person would not read as part of the answer."""
    unscored: str = ""
    """The rest of the removed text. A person may read it as part of the answer, so training penalises it."""
    unfinished: bool = False
    """Whether the caption is empty because the reasoning never closed, or because the pattern did not match."""


def may_be_wrapped(text: str) -> bool:
    """Returns whether anything might be removed from a text. This is fast enough to run on a whole joined corpus."""
    return may_contain_markers(text) or any(map(text.__contains__, _WRAPPER_HINTS))


def extract_caption(completion: str, extract: Extract = True) -> Extracted:
    """Extracts the caption from a completion, in the way that the `extract` setting selects."""
    if extract is False:
        return Extracted(completion, completion)
    if not is_pattern(extract) and not may_be_wrapped(completion):
        return Extracted(completion, completion)

    check_deadline()
    if extract is True:
        return _extract_by_all_rules(completion)
    if extract == TAGS:
        return _extract_by_tags(completion)
    return _extract_by_pattern(completion, extract)


def extract_for_references(extract: Extract) -> Extract:
    """Returns the `extract` setting for references. A pattern applies only to completions, so it becomes True."""
    return True if is_pattern(extract) else extract


def extract_reference_captions(references: Iterable[str], extract: Extract = True) -> list[str]:
    """Extracts the captions from references, and drops any that are blank."""
    extract = extract_for_references(extract)
    captions = []
    for reference in references:
        for text in expand_reference_list(reference, extract):
            caption = extract_caption(text, extract).caption
            if caption.strip():
                captions.append(caption)
    return captions


def expand_reference_list(reference: str, extract: Extract) -> list[str]:
    """Expands a JSON object that holds a list of references, as Label Studio writes. Other text is one reference."""
    if extract is not True:
        return [reference]
    return parse_json_caption_list(reference) or [reference]


def _extract_by_all_rules(completion: str) -> Extracted:
    prompt, reply = split_prompt(completion)
    split = split_reasoning(reply)
    if split.answer is None:
        return _unfinished(completion)

    # After a decoded prompt, further turns belong to the prompt, as few-shot examples do. Without a prompt, they mean
    # that the model kept generating after its answer.
    turn = cut_last_answer(split.answer) if prompt else cut_first_answer(split.answer)
    tagged = cut_any_answer_tag(turn.inside)
    unmarked = remove_markers(tagged.inside)
    unwrapped = remove_wrappers(unmarked)

    marked = tagged.inside
    if unwrapped.inside != unmarked:
        marked = unwrapped.inside + "".join(find_markers(tagged.inside))

    return Extracted(
        caption=_strip_if_changed(unwrapped.inside, completion),
        caption_with_markers=marked,
        context=" ".join([prompt, split.reasoning, unwrapped.reasoning]),
        unscored=" ".join([split.misplaced, turn.outside, tagged.outside, unwrapped.outside]),
    )


def _extract_by_tags(completion: str) -> Extracted:
    split = split_think_tags(completion)
    if split.answer is None:
        return _unfinished(completion)

    tagged = cut_standard_tag(split.answer)
    return Extracted(
        caption=_strip_if_changed(remove_markers(tagged.inside), completion),
        caption_with_markers=tagged.inside,
        context=split.reasoning,
        unscored=f"{split.misplaced} {tagged.outside}",
    )


def _extract_by_pattern(completion: str, pattern: str) -> Extracted:
    text = completion
    reasoning = ""
    # A pattern that mentions a reasoning tag has to see the reasoning. For any other pattern, the reasoning is removed
    # first.
    if not pattern_has_think_tag(pattern):
        split = split_think_tags(completion)
        if split.answer is None:
            return _unfinished(completion)
        text = split.answer
        reasoning = f"{split.reasoning} {split.misplaced}"

    matched = cut_by_pattern(text, pattern)
    if matched is None:
        return _unfinished(completion)

    # The user's own format asks for the text around the match, so that text is context and is not penalised.
    return Extracted(
        caption=_strip_if_changed(remove_markers(matched.inside), completion),
        caption_with_markers=matched.inside,
        context=f"{reasoning} {matched.outside}",
    )


def _strip_if_changed(caption: str, completion: str) -> str:
    """Strips the white space around a caption, unless nothing was removed from the completion."""
    return completion if caption == completion else caption.strip()


def _unfinished(completion: str) -> Extracted:
    return Extracted(caption="", caption_with_markers="", context=completion, unfinished=True)
