"""The tokenizers by name. Each turns text into tokens with spaces between them, and is imported when first used."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module

from capcritic.common.errors import SettingError, suggest

_MODULES = {"ptb": "ptb", "unicode": "any_script", "whitespace": "whitespace", "simple": "simple"}
TOKENIZERS = tuple(_MODULES)
TRAINING_TOKENIZER = "simple"
# Below this share, such captions are quoted signs in a corpus of another language.
_NOTABLE_SHARE = 0.01


def tokenizer_named(name: str) -> str:
    """The name as it is listed, whatever its letter case."""
    if name.strip().lower() not in _MODULES:
        raise SettingError(f"There is no tokenizer '{name}'. {suggest(name, _MODULES)}")
    return name.strip().lower()


@cache
def spacer(tokenizer: str) -> Callable[[str], str]:
    """The function that gives a text's tokens, with spaces between them and no line break."""
    return import_module(f"{__name__}.{_MODULES[tokenizer]}").spaced_tokens


def spaced_tokens(text: str, tokenizer: str = TRAINING_TOKENIZER) -> str:
    return spacer(tokenizer)(text)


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
    from capcritic.common.tokenizer.fitness import cannot_split

    unsplit = [text for text in foreign if cannot_split(text, tokenizer)]
    if len(unsplit) < _NOTABLE_SHARE * len(captions):
        return None
    return (
        f"The {tokenizer} tokenizer cannot split {len(unsplit):,} of {len(captions):,} captions into words, such as "
        f"{unsplit[0][:40]!r}, so their word-based scores will be near 0. Use the unicode tokenizer: {how_to_choose}."
    )
