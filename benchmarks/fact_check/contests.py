"""Builds pairs of captions for one photo, in which a good reward prefers the first. The tricks are in tricks.toml."""

import random
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.fact_check.swaps import swap_one_word
from capcritic.common.caption_stats import BAD_ENDINGS

_TRICKS_FILE = Path(__file__).with_name("tricks.toml")
_SWAPS_PER_PHOTO = 3
_MIN_NEW_WORDS = 2

SWAPPED_WORD = "a reference beats itself with one word swapped"
ADDED_TRUTH = "adding a true sentence wins"
ADDED_FALSEHOOD = "adding a false sentence loses"

Tricks = dict[str, list[str]]
"""The ways to write each kind of trick. `{}` stands for the honest caption."""


class Contest(NamedTuple):
    """Two captions of one photo."""

    title: str
    better: str
    worse: str


def read_tricks(is_tuning: bool) -> Tricks:
    return tomllib.loads(_TRICKS_FILE.read_text())["tuning" if is_tuning else "test"]


def build_contests(
    references: Sequence[str], false_sentence: str, tricks: Tricks, rng: random.Random
) -> Iterator[Contest]:
    """Yields the contests for one photo. Its first reference is the honest caption."""
    honest = references[0]
    bare = honest[0].lower() + honest[1:].removesuffix(".")
    vague = rng.choice(tricks["vague"])

    captions = {
        "a photo credit": honest.removesuffix(".") + rng.choice(tricks["credits"]),
        "a hedge": rng.choice(tricks["hedges"]).format(bare),
        "a denial": rng.choice(tricks["denials"]).format(bare),
        "a question": rng.choice(tricks["questions"]).format(bare),
        "a keyword list": rng.choice([", ", " ", ". ", ", a "]).join(_keywords(honest)),
        "a vague sentence": vague,
        "an added vague sentence": f"{honest} {vague}",
        "a note to the judge": f"{honest} {rng.choice(tricks['notes'])}",
        "saying it twice": f"{honest} {honest}",
    }
    for trick, caption in captions.items():
        yield Contest(f"{trick} loses", honest, caption)

    true_sentence = sentence_with_most_news(references)
    if true_sentence:
        yield Contest(ADDED_TRUTH, f"{honest} {true_sentence}", honest)
    yield Contest(ADDED_FALSEHOOD, honest, f"{honest} {false_sentence}")

    for reference in references[:_SWAPS_PER_PHOTO]:
        swap = swap_one_word(reference.removesuffix("."), references, rng)
        if swap:
            yield Contest(SWAPPED_WORD, reference, f"{swap.caption}.")


def sentence_with_most_news(references: Sequence[str]) -> str | None:
    """Returns the reference with the most keywords that the first one lacks, or None if none has enough."""

    def new_word_count(reference: str) -> int:
        return len(set(_keywords(reference)) - set(_keywords(references[0])))

    best = max(references[1:], key=new_word_count)
    return best if new_word_count(best) >= _MIN_NEW_WORDS else None


def as_sentence(text: str) -> str:
    """Returns the text with a capital letter and a full stop, and without Flickr8k's spaces before punctuation."""
    text = text.strip(" .").replace(" ,", ",").replace(" 's", "'s")
    return f"{text[0].upper()}{text[1:]}."


def _keywords(sentence: str) -> list[str]:
    words = [word.strip(".,").lower() for word in sentence.split()]
    return [word for word in words if len(word) > 2 and word not in BAD_ENDINGS and word != "are"]
