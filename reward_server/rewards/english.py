"""Detects captions that are not in English, and finds the files and cleans the input of METEOR and SPICE."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError, needs_extra

# These are line breaks, other control characters, and halves of surrogate pairs.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# The Java implementations separate the fields of a line with this.
_FIELD_SEPARATOR = "|||"

_MAX_SAMPLED_CAPTIONS = 200
_MAX_WORDS_PER_CAPTION = 100
# Another language must be this many times as likely as the expected one, since the classifier errs on a few words.
_MIN_ODDS_AGAINST_EXPECTED = 300
# Text in which more than this fraction of the words are English-only needs no classifier, which takes half a second to
# load.
_CLEARLY_ENGLISH_FRACTION = 0.05
_ENGLISH_ONLY_WORDS = frozenset("the with and that from their while next sitting standing".split())


def pycocoevalcap_folder(name: str) -> Path:
    """Returns a subfolder of pycocoevalcap, such as `meteor`, and checks that the `meteor` extra is installed.

    It does not import pycocoevalcap, whose SPICE class starts a download.
    """
    with needs_extra("meteor"):
        _find_package("py3langid")
        spec = _find_package("pycocoevalcap")
    package_folders = list(spec.submodule_search_locations or ())
    return Path(package_folders[0]) / name


def _find_package(name: str) -> ModuleSpec:
    spec = find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(name=name)
    return spec


def sanitize_for_java(text: str) -> str:
    """Returns the text as one line, without anything that the Java implementations would take for a separator."""
    text = _UNSAFE_CHARACTERS.sub(" ", text)
    text = text.replace(_FIELD_SEPARATOR, "")
    return re.sub(" +", " ", text).strip(" ")


def require_english(captions: Sequence[str], description: str, metric: str) -> None:
    """Raises `DataError` if the captions are not in English. `description` names them, as in "references"."""
    message = non_english_message(captions, description, metric)
    if message is not None:
        raise DataError(message)


def non_english_message(captions: Sequence[str], description: str, metric: str) -> str | None:
    """Returns an error message if the captions are not in English, or else None."""
    language = detect_foreign_language(captions)
    if language is None:
        return None
    return (
        f"{metric} is for English only, and the {description} seem to be in another language ('{language}'). "
        "Use chrF, or CIDEr with the unicode tokenizer."
    )


def detect_foreign_language(captions: Sequence[str]) -> str | None:
    """Returns the code of the captions' language, judged from a sample of them, or None if it is English."""
    stride = len(captions) // _MAX_SAMPLED_CAPTIONS + 1
    words = []
    for caption in captions[::stride]:
        words += caption.lower().split()[:_MAX_WORDS_PER_CAPTION]

    english_only_count = sum(word in _ENGLISH_ONLY_WORDS for word in words)
    if english_only_count > _CLEARLY_ENGLISH_FRACTION * len(words):
        return None

    return _likelier_language(words, expected="en")


def detect_other_language(caption: str, expected: str) -> str | None:
    """Returns the code of one caption's language, or None unless that is clearly not the language `expected`."""
    words = caption.lower().split()[:_MAX_WORDS_PER_CAPTION]
    if expected == "en" and not _ENGLISH_ONLY_WORDS.isdisjoint(words):
        return None
    return _likelier_language(words, expected)


def _likelier_language(words: Sequence[str], expected: str) -> str | None:
    # Each word is used once, so that a model that repeats itself is not mistaken for one that writes another language.
    distinct_words = " ".join(dict.fromkeys(words))
    ranking = _language_identifier().rank(distinct_words)
    language, probability = ranking[0]
    expected_probability = dict(ranking)[expected]
    return language if probability > _MIN_ODDS_AGAINST_EXPECTED * expected_probability else None


@cache
def _language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
