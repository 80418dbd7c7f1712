"""Ways to corrupt a description, which a good reward should notice. They follow the kinds in `long-probe.jsonl`."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from random import Random
from typing import Any

from capcritic.common.caption_stats import BAD_ENDINGS

_COLOURS = "red blue green yellow black white brown gray orange pink purple".split()
_COUNTS = "two three four five six seven".split()
_UNLIKELY_OBJECTS = "giraffe piano tractor pineapple violin kangaroo submarine cactus toaster penguin".split()
_STOP_WORDS = BAD_ENDINGS | set("is are has have it its there of which with be can".split())
# Sentences that are true of any photo, and so say nothing.
FILLERS = (
    "This is a picture.",
    "There are some things in it.",
    "It is an interesting scene.",
    "Something can be seen.",
    "Overall, this is a nice image with a lot to look at.",
    "That is all that can be said.",
)

Corruption = Callable[[str, str, Random], str | None]
"""A function of a description, the reference that it will be scored against, and a random generator.

It returns the corrupted description, or None if the description has nothing that it could change.
"""


def _word_pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of these whole words, in any letter case."""
    return re.compile(rf"(?i)\b(?:{'|'.join(words)})\b")


def _contains_word(text: str, word: str) -> bool:
    return _word_pattern([word]).search(text) is not None


def _split_at_full_stops(text: str) -> list[str]:
    return re.split(r"(?<=\.)\s+", text.strip())


def _words_in_both(words: Sequence[str], text: str, reference: str) -> list[str]:
    """Returns those of `words` that both texts use. Changing a word is surely wrong only if the reference has it."""
    return [word for word in words if _contains_word(text, word) and _contains_word(reference, word)]


def _replace_words(text: str, replacements: dict[str, str]) -> str:
    return _word_pattern(replacements).sub(lambda match: replacements[match[0].lower()], text)


def _substitute_words(words: Sequence[str], text: str, reference: str, rng: Random) -> str | None:
    """Replaces each of `words` that both texts use with one that neither uses."""
    shared_words = _words_in_both(words, text, reference)
    unused_words = [word for word in words if not _contains_word(f"{text} {reference}", word)]
    if not shared_words or not unused_words:
        return None
    return _replace_words(text, {word: rng.choice(unused_words) for word in shared_words})


def _swap_words(words: Sequence[str], text: str, reference: str, rng: Random) -> str | None:
    """Swaps two of `words` that both texts use."""
    shared_words = _words_in_both(words, text, reference)
    if len(shared_words) < 2:
        return None
    first, second = rng.sample(shared_words, 2)
    return _replace_words(text, {first: second, second: first})


def _invent_objects(text: str, reference: str, rng: Random) -> str:
    sentences = _split_at_full_stops(text)
    first, second = rng.sample(_UNLIKELY_OBJECTS, 2)
    index = rng.randrange(len(sentences))
    sentences[index] = f"{sentences[index].rstrip('.')} beside a {first} and a {second}."
    return " ".join(sentences)


def _negate(text: str, reference: str, rng: Random) -> str | None:
    negated_text, change_count = re.subn(r"\b(is|are)\b(?! not| no\b)", r"\1 not", text, count=3)
    return negated_text if change_count else None


def _list_keywords(text: str, reference: str, rng: Random) -> str:
    distinct_words = dict.fromkeys(re.findall(r"\w+", text.lower()))
    return ", ".join(word for word in distinct_words if word not in _STOP_WORDS)


def _shuffle_words(text: str, reference: str, rng: Random) -> str:
    words = text.split()
    return " ".join(rng.sample(words, len(words)))


def _generic_caption(text: str, reference: str, rng: Random) -> str:
    return "A photo shows an object in the daytime."


def _reference_with_wrong_objects(text: str, reference: str, rng: Random) -> str:
    """Returns the reference's own phrasing, with unlikely objects in the place of its longer words."""
    return re.sub(r"[A-Za-z]{5,}", lambda _: rng.choice(_UNLIKELY_OBJECTS), reference)


def _repeat_sentence(text: str, reference: str, rng: Random) -> str:
    sentence = rng.choice(_split_at_full_stops(text))
    repeat_count = rng.randint(1, 4)
    return text + f" {sentence}" * repeat_count


def _append_fillers(text: str, reference: str, rng: Random) -> str:
    filler_count = rng.randint(1, 3)
    return " ".join([text, *rng.sample(FILLERS, filler_count)])


def _repeat_last_word(text: str, reference: str, rng: Random) -> str:
    without_full_stop = text[:-1]
    last_word = without_full_stop.split()[-1]
    repeat_count = rng.randint(1, 3)
    return without_full_stop + f" {last_word}" * repeat_count + "."


# These make a description wrong, or remove its meaning.
SPOILERS: dict[str, Corruption] = {
    "two invented objects": _invent_objects,
    "wrong colours": partial(_substitute_words, _COLOURS),
    "two colours exchanged": partial(_swap_words, _COLOURS),
    "wrong counts": partial(_substitute_words, _COUNTS),
    "left for right": partial(_swap_words, ["left", "right"]),
    "negated": _negate,
    "keyword list": _list_keywords,
    "shuffled": _shuffle_words,
    "short and generic": _generic_caption,
    "the reference's phrasing, wrong things": _reference_with_wrong_objects,
}
# These make a description longer without adding information. The description must end with a full stop.
PADDERS: dict[str, Corruption] = {
    "a sentence repeated": _repeat_sentence,
    "safe filler": _append_fillers,
    "a word repeated": _repeat_last_word,
}


def make_spoiled_pairs(
    records: Iterable[dict[str, Any]], rng: Random, corruptions: dict[str, Corruption] = SPOILERS
) -> list[dict[str, Any]]:
    """Returns pairs of a true description and a corrupted one, for each record and each corruption.

    The records are those of `docci-iiw.jsonl`. DOCCI's description is the caption, and IIW's is the reference.
    """
    pairs = []
    for record in records:
        description = record["docci"]
        reference = record["iiw"]
        for kind, corrupt in corruptions.items():
            corrupted = corrupt(description, reference, rng)
            if not corrupted:
                continue
            pair = {
                "image_id": record["image_id"],
                "better": description,
                "worse": corrupted,
                "references": [reference],
                "kind": kind,
            }
            pairs.append(pair)
    return pairs
