"""Makes a true caption false by swapping one action, colour, garment, gender or place for a similar one.

A swap is model-labelled: it is taken to be false if none of the photo's references has the new word.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

# A word is swapped for another in its own group, which fits the same grammar and is as plausible.
GROUPS_BY_KIND = {
    "action": [
        "running walking standing sitting jumping lying swimming sleeping dancing",
        "runs walks stands sits jumps swims sleeps dances",
        "holding throwing catching kicking eating pushing",
        "holds throws catches kicks eats pushes",
        "riding pushing fixing carrying",
        "smiling crying yelling",
    ],
    "colour": ["red blue green yellow pink purple black white brown"],
    "garment": ["shirt jacket dress sweater coat swimsuit suit", "shorts jeans skirts", "hat helmet scarf mask"],
    "gender": ["man woman", "men women", "boy girl", "boys girls"],
    "place": [
        "beach street field park forest playground mountain",
        "grass snow sand water mud",
        "pool lake ocean river fountain",
        "bench wall rock couch bed table",
    ],
}


class Swap(NamedTuple):
    """A caption with one wrong word."""

    kind: str
    caption: str


def swap_one_word(caption: str, references: Sequence[str], rng: random.Random) -> Swap | None:
    """Returns the caption with one word swapped, or None if it has no word to swap. Every kind is equally likely."""
    words = caption.split()
    words_of_references = set(" ".join(references).lower().split())

    swaps_by_kind: dict[str, list[str]] = {}
    for kind, groups in GROUPS_BY_KIND.items():
        for group in map(str.split, groups):
            false_words = [word for word in group if word not in words_of_references]
            for position, word in enumerate(words):
                if word.lower() in group and false_words:
                    swapped_words = [*words[:position], rng.choice(false_words), *words[position + 1 :]]
                    swaps_by_kind.setdefault(kind, []).append(" ".join(swapped_words))

    if not swaps_by_kind:
        return None
    kind = rng.choice(sorted(swaps_by_kind))
    return Swap(kind, rng.choice(swaps_by_kind[kind]))
