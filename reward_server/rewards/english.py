"""Telling English from other languages, and what METEOR and SPICE share: their files, and plain English input."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError, needs_extra

# Line breaks, other control characters, and halves of characters.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_CAPTIONS_SAMPLED = 200
# How much likelier than English another language must be. On a few words, the classifier is often wrong.
_ODDS_AGAINST_ENGLISH = 300
# Text with this share of these words does not need the classifier, which takes half a second to load.
_ONLY_ENGLISH, _PLAINLY_ENGLISH = frozenset("the with and that from their while next sitting standing".split()), 0.05


def coco_folder(name: str) -> Path:
    """Found without importing pycocoevalcap, whose SPICE class starts a download."""
    with needs_extra("meteor"):
        for package in ("py3langid", "pycocoevalcap"):
            if (spec := find_spec(package)) is None:
                raise ModuleNotFoundError(name=package)
    assert spec is not None
    return Path(next(iter(spec.submodule_search_locations or ()))) / name


def sanitized(text: str) -> str:
    """One line that holds no separator of the jars' protocols."""
    return re.sub(" +", " ", _UNSAFE.sub(" ", text).replace("|||", "")).strip(" ")


def require_english(captions: Sequence[str], what: str, metric: str) -> None:
    if refusal := why_not_english(captions, what, metric):
        raise DataError(refusal)


def why_not_english(captions: Sequence[str], what: str, metric: str) -> str | None:
    language = foreign_language(captions)
    if language is None:
        return None
    return (
        f"{metric} is for English only, and the {what} seem to be in another language ('{language}'). "
        "Use chrF, or CIDEr with the unicode tokenizer."
    )


def foreign_language(captions: Sequence[str]) -> str | None:
    """The language's code, or None for English.

    It goes by the distinct words of a sample, so that a model that repeats itself is not taken for a foreign one.
    """
    sample = captions[:: len(captions) // _CAPTIONS_SAMPLED + 1]
    words = [word for text in sample for word in text.lower().split()[:100]]
    if sum(word in _ONLY_ENGLISH for word in words) > _PLAINLY_ENGLISH * len(words):
        return None
    ranking = _language_identifier().rank(" ".join(dict.fromkeys(words)))
    language, likeliest = ranking[0]
    return language if likeliest > _ODDS_AGAINST_ENGLISH * dict(ranking)["en"] else None


@cache
def _language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
