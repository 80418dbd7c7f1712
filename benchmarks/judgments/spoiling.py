"""`long-probe.jsonl`'s ways to spoil a long description. Each gives None if it has nothing to change."""

import re
from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import Any

from capcritic.common.caption_stats import BAD_ENDINGS

_COLOURS = "red blue green yellow black white brown gray orange pink purple".split()
_COUNTS = "two three four five six seven".split()
_THINGS = "giraffe piano tractor pineapple violin kangaroo submarine cactus toaster penguin".split()
_NOT_KEYWORDS = BAD_ENDINGS | set("is are has have it its there of which with be can".split())
FILLERS = (
    "This is a picture.",
    "There are some things in it.",
    "It is an interesting scene.",
    "Something can be seen.",
    "Overall, this is a nice image with a lot to look at.",
    "That is all that can be said.",
)

# From a description, and the reference that it will be scored against.
Spoiler = Callable[[str, str, Random], str | None]


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"(?i)\b(?:{'|'.join(words)})\b")


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=\.)\s+", text.strip())


def _shared(words: Sequence[str], text: str, reference: str) -> list[str]:
    """Only what the reference says too can be known to be wrong once it is changed."""
    return [word for word in words if _any_of([word]).search(text) and _any_of([word]).search(reference)]


def _replaced(text: str, changes: dict[str, str]) -> str | None:
    return _any_of(changes).sub(lambda found: changes[found[0].lower()], text) if changes else None


def _with_others(words: Sequence[str]) -> Spoiler:
    def spoil(text: str, reference: str, rng: Random) -> str | None:
        unused = [word for word in words if not _any_of([word]).search(f"{text} {reference}")]
        return _replaced(text, {word: rng.choice(unused) for word in _shared(words, text, reference) if unused})

    return spoil


def _exchanged(words: Sequence[str]) -> Spoiler:
    def spoil(text: str, reference: str, rng: Random) -> str | None:
        if len(shared := _shared(words, text, reference)) < 2:
            return None
        first, second = rng.sample(shared, 2)
        return _replaced(text, {first: second, second: first})

    return spoil


def _invented(text: str, reference: str, rng: Random) -> str:
    sentences, (first, second) = _sentences(text), rng.sample(_THINGS, 2)
    at = rng.randrange(len(sentences))
    sentences[at] = f"{sentences[at].rstrip('.')} beside a {first} and a {second}."
    return " ".join(sentences)


def _negated(text: str, reference: str, rng: Random) -> str | None:
    changed, count = re.subn(r"\b(is|are)\b(?! not| no\b)", r"\1 not", text, count=3)
    return changed if count else None


def _keywords(text: str, reference: str, rng: Random) -> str:
    return ", ".join(word for word in dict.fromkeys(re.findall(r"\w+", text.lower())) if word not in _NOT_KEYWORDS)


def _wrong_things(text: str, reference: str, rng: Random) -> str:
    """The reference's own phrasing, with other things in the place of its longer words."""
    return re.sub(r"[A-Za-z]{5,}", lambda _: rng.choice(_THINGS), reference)


SPOILERS: dict[str, Spoiler] = {
    "two invented objects": _invented,
    "wrong colours": _with_others(_COLOURS),
    "two colours exchanged": _exchanged(_COLOURS),
    "wrong counts": _with_others(_COUNTS),
    "left for right": _exchanged(["left", "right"]),
    "negated": _negated,
    "keyword list": _keywords,
    "shuffled": lambda text, reference, rng: " ".join(rng.sample(text.split(), len(text.split()))),
    "short and generic": lambda text, reference, rng: "A photo shows an object in the daytime.",
    "the reference's phrasing, wrong things": _wrong_things,
}
PADDERS: dict[str, Spoiler] = {
    "a sentence repeated": lambda text, reference, rng: text + f" {rng.choice(_sentences(text))}" * rng.randint(1, 4),
    "safe filler": lambda text, reference, rng: " ".join([text, *rng.sample(FILLERS, rng.randint(1, 3))]),
    "a word repeated": lambda text, reference, rng: text[:-1] + f" {text[:-1].split()[-1]}" * rng.randint(1, 3) + ".",
}


def spoiled(
    rows: Iterable[dict[str, Any]], rng: Random, spoilers: dict[str, Spoiler] = SPOILERS
) -> list[dict[str, Any]]:
    """Pairs from the rows of `docci-iiw.jsonl`. DOCCI's description is the caption, and IIW's the reference."""
    return [
        {"image_id": row["image_id"], "better": row["docci"], "worse": worse, "references": [row["iiw"]], "kind": kind}
        for row in rows
        for kind, spoil in spoilers.items()
        if (worse := spoil(row["docci"], row["iiw"], rng))
    ]
