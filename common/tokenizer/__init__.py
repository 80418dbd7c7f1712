"""The tokenizers by name. Each turns text into tokens with spaces between them, and is imported when first used."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import islice

from capcritic.common.errors import SettingError, suggest

_MODULES = {"ptb": "ptb", "unicode": "any_script", "simple": "simple"}
TOKENIZERS = (*_MODULES, "whitespace")
TRAINING_TOKENIZER = "simple"
AUTO = "auto"
# Below this share, such captions are quoted signs in a corpus of another language.
_NOTABLE_SHARE = 0.01
_ascii_letters = re.compile("[A-Za-z]").findall

with_accents_joined = partial(unicodedata.normalize, "NFC")
"""Some programs store an accent apart from its letter. The word looks the same, and must match."""


def tokenizer_named(name: str) -> str:
    """The name as it is listed, whatever its letter case. It may be `AUTO`, which `tokenizer_for` settles."""
    if name.strip().lower() not in (*TOKENIZERS, AUTO):
        raise SettingError(f"There is no tokenizer '{name}'. {suggest(name, [*TOKENIZERS, AUTO])}")
    return name.strip().lower()


def tokenizer_for(references: Iterable[str], asked: str = AUTO, usual: str = AUTO) -> str:
    """The one that was asked for. For `AUTO` that is `usual`, or else ptb, unless that cannot split the references."""
    if (asked := tokenizer_named(asked)) != AUTO:
        return asked
    texts, usual = list(references), "ptb" if usual == AUTO else usual
    enough = max(_NOTABLE_SHARE * len(texts), 1)
    # An English caption that quotes a sign in another script still has mostly ASCII letters.
    foreign = [
        text for text in texts if not text.isascii() and len(_ascii_letters(text)) < 0.75 * sum(map(str.isalpha, text))
    ]
    if len(foreign) < enough:
        return usual
    from capcritic.common.tokenizer.any_script import cannot_split

    unsplit = (text for text in foreign if cannot_split(text, usual))
    return "unicode" if len([*islice(unsplit, math.ceil(enough))]) >= enough else usual


@cache
def tokenizer_function(tokenizer: str) -> Callable[[str], str]:
    """The function that gives a text's tokens, with spaces between them. With no references, `AUTO` is unicode."""
    if tokenizer == "whitespace":  # For text that is tokenized already. Letter case and punctuation stay.
        return lambda text: " ".join(text.split())
    return import_module(f"{__name__}.{_MODULES['unicode' if tokenizer == AUTO else tokenizer]}").spaced_tokens


def spaced_tokens(text: str, tokenizer: str = TRAINING_TOKENIZER) -> str:
    return tokenizer_function(tokenizer)(with_accents_joined(text))


def spaced_tokens_of_all(texts: Sequence[str], tokenizer: str) -> list[str]:
    texts = [*map(with_accents_joined, texts)]
    if tokenizer == "ptb":
        return import_module(f"{__name__}.ptb").spaced_tokens_of_all(texts)
    return [*map(tokenizer_function(tokenizer), texts)]


def tokenize(text: str, tokenizer: str = TRAINING_TOKENIZER) -> list[str]:
    return [token for token in spaced_tokens(text, tokenizer).split(" ") if token]


def join_tokens(tokens: Sequence[str], tokenizer: str) -> str:
    """Tokens as a caption: with spaces between them, except in scripts that are written without."""
    text = " ".join(tokens)
    if tokenizer == "unicode":
        from capcritic.common.tokenizer.any_script import as_written

        return as_written(text)
    return text


def unsplit_warning(captions: Sequence[str], tokenizer: str, how_to_choose: str) -> str | None:
    """What to tell the user if `tokenizer` does not suit the captions. `how_to_choose` selects `unicode`."""
    foreign = [text for text in captions if not text.isascii()] if tokenizer != "unicode" else []
    if not foreign or len(foreign) < _NOTABLE_SHARE * len(captions):
        return None
    from capcritic.common.tokenizer.any_script import cannot_split

    unsplit = [text for text in foreign if cannot_split(text, tokenizer)]
    if len(unsplit) < _NOTABLE_SHARE * len(captions):
        return None
    return (
        f"The {tokenizer} tokenizer cannot split {len(unsplit):,} of {len(captions):,} captions into words, such as "
        f"{unsplit[0][:40]!r}, so their word-based scores will be near 0. Use the unicode tokenizer: {how_to_choose}."
    )
