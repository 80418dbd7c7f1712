"""Finds the caption inside what a model wrote. docs/data.md lists what is cut.

The prompt goes first, then the reasoning, then any further chat turns, and last the wrappers around the answer.
"""

from collections.abc import Iterable
from typing import NamedTuple

from capcritic.common.completions.json_answers import json_caption_list
from capcritic.common.completions.markers import markers_in, may_hold_markers, without_markers
from capcritic.common.completions.reasoning import BARE_FINAL, split_reasoning, split_think_tags
from capcritic.common.completions.setting import TAGS, Extract, is_pattern, matched_answer, pattern_sees_reasoning
from capcritic.common.completions.turns import first_answer, last_answer, split_prompt
from capcritic.common.completions.wrappers import INTERJECTIONS, any_tagged_answer, tagged_answer, unwrapped
from capcritic.common.deadline import check_deadline

MAX_COMPLETION_CHARACTERS = 500_000

# Everything that can be cut has a marker's sign or one of these in it.
_SIGNS = (":", "\n", "{", "`", "b'", 'b"', BARE_FINAL, "happy to", *INTERJECTIONS)


class Extracted(NamedTuple):
    caption: str
    marked: str
    """The caption with its markers still in it."""
    context: str = ""
    """The prompt and the reasoning, which no reader takes for part of the answer."""
    unscored: str = ""
    """The rest of what was cut. A reader may take it for part of the answer, so a trainer pays for it."""
    unfinished: bool = False
    """The reasoning never closed, or the pattern found nothing, so the caption is empty."""


def may_be_wrapped(text: str) -> bool:
    """Whether anything could be cut. This is quick enough to ask of a whole corpus, joined."""
    return may_hold_markers(text) or any(map(text.__contains__, _SIGNS))


def caption_in(completion: str, extract: Extract = True) -> Extracted:
    if extract is False or not (is_pattern(extract) or may_be_wrapped(completion)):
        return Extracted(completion, completion)
    check_deadline()
    if extract is True:
        return _by_every_rule(completion)
    if extract == TAGS:
        return _by_tags(completion)
    return _by_pattern(completion, extract)


def extract_for_references(extract: Extract) -> Extract:
    """The setting that applies to references. A pattern is for completions alone."""
    return True if is_pattern(extract) else extract


def bare_references(references: Iterable[str], extract: Extract = True) -> list[str]:
    """The captions inside the references, less those that are blank."""
    extract = extract_for_references(extract)
    captions = []
    for reference in references:
        captions += [caption_in(text, extract).caption for text in references_inside(reference, extract)]
    return [caption for caption in captions if caption.strip()]


def references_inside(reference: str, extract: Extract) -> list[str]:
    """Several references if the text is a JSON object with a list of them, as Label Studio writes. Else the text."""
    if extract is not True:
        return [reference]
    return json_caption_list(reference) or [reference]


def _by_every_rule(completion: str) -> Extracted:
    prompt, reply = split_prompt(completion)
    split = split_reasoning(reply)
    if split.answer is None:
        return _unfinished(completion)
    # After a decoded prompt, further turns are more of the prompt, such as examples. Without one, the model ran on.
    turn = last_answer(split.answer) if prompt else first_answer(split.answer)
    tagged = any_tagged_answer(turn.inside)
    text = without_markers(tagged.inside)
    bare = unwrapped(text)

    marked = tagged.inside if bare.inside == text else bare.inside + "".join(markers_in(tagged.inside))
    caption = completion if bare.inside == completion else bare.inside.strip()
    context = " ".join([prompt, split.reasoning, bare.reasoning])
    unscored = " ".join([split.misplaced, turn.outside, tagged.outside, bare.outside])
    return Extracted(caption, marked, context, unscored)


def _by_tags(completion: str) -> Extracted:
    split = split_think_tags(completion)
    if split.answer is None:
        return _unfinished(completion)
    tagged = tagged_answer(split.answer)
    caption = _without_markers_or_padding(tagged.inside, completion)
    return Extracted(caption, tagged.inside, split.reasoning, f"{split.misplaced} {tagged.outside}")


def _by_pattern(completion: str, pattern: str) -> Extracted:
    text: str | None = completion
    reasoning = ""
    if not pattern_sees_reasoning(pattern):
        split = split_think_tags(completion)
        text = split.answer
        reasoning = f"{split.reasoning} {split.misplaced}"
    matched = None if text is None else matched_answer(text, pattern)
    if matched is None:
        return _unfinished(completion)
    caption = _without_markers_or_padding(matched.inside, completion)
    # The user's own format asks for the text around the match, so it is as free as reasoning.
    return Extracted(caption, matched.inside, context=f"{reasoning} {matched.outside}")


def _without_markers_or_padding(answer: str, completion: str) -> str:
    """A completion from which nothing was cut keeps its white space."""
    text = without_markers(answer)
    return completion if text == completion else text.strip()


def _unfinished(completion: str) -> Extracted:
    return Extracted("", "", context=completion, unfinished=True)
