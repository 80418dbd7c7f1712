"""Refuses to score references in another language with models that read only English."""

from collections.abc import Iterable, Sequence

import regex

from capcritic.common.errors import RequestError, needs_extra
from capcritic.common.readers.prose import fraction_passing, is_tag_list
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.english import detect_foreign_language

_MAX_IMAGES_SAMPLED = 200
_REFERENCES_SAMPLED_PER_IMAGE = 2
_MIN_FOREIGN_FRACTION = 0.25
_MAX_CHARACTERS_SCREENED = 1000
_MAX_CHARACTERS_TOKENIZED = 500

# Other languages seldom have these words, and an English sentence seldom lacks them for long.
_ENGLISH_WORDS = frozenset("the of and with at that from their while next".split())
_MIN_ENGLISH_WORD_FRACTION = 0.08
_MIN_WORDS_IN_A_SENTENCE = 4
_NON_LATIN_LETTER = regex.compile(r"[^\P{L}\p{Latin}]")
_THREE_ASCII_WORDS = regex.compile(r"(?:[A-Za-z'-]+,? ){3}")


def require_supported_language(rewards: Iterable[Reward], references: Sequence[Sequence[str]]) -> None:
    """Raises `RequestError` if the references are in a language that one of the rewards' models cannot read.

    `references` has a list for each image. Captions are never checked, since a policy may write anything.
    """
    if not references:
        return
    text_readers = []
    for reward in rewards:
        text_readers += [model.text_model_info for model in reward.models if model.text_model_info]
    if not text_readers:
        return

    sample = _sample_references(references)
    suspect_texts = [text for text in sample if _may_be_foreign(text)]
    if not suspect_texts or len(suspect_texts) < _MIN_FOREIGN_FRACTION * len(sample):
        return

    with needs_extra("models"):
        language = detect_foreign_language(suspect_texts)
        if language is None:
            return
        from capcritic.embedder.text.languages import cannot_read_language

    truncated_texts = [text[:_MAX_CHARACTERS_TOKENIZED] for text in suspect_texts]
    problems = []
    for model_name, setting, multilingual_model in text_readers:
        if cannot_read_language(model_name, setting, truncated_texts):
            problems.append(f"\n  {setting} is {model_name}. Set it to one that can, such as {multilingual_model}.")
    if problems:
        distinct_problems = "".join(dict.fromkeys(problems))
        raise RequestError(
            f"The references seem to be in another language than English ('{language}'), which these models cannot "
            f"read:{distinct_problems}\nOr use chrf or cider, which need no model."
        )


def _sample_references(references: Sequence[Sequence[str]]) -> list[str]:
    """Returns the first few references of evenly spaced images."""
    step = len(references) // _MAX_IMAGES_SAMPLED + 1
    sample: list[str] = []
    for image in range(0, len(references), step):
        sample.extend(references[image][:_REFERENCES_SAMPLED_PER_IMAGE])
    return sample


def _may_be_foreign(text: str) -> bool:
    """Returns whether a text may be a sentence in another language, and so is worth showing to a language detector.

    English captions quote signs, and name people, species and dishes. A detector would take those words for a foreign
    language.
    """
    beginning = text[:_MAX_CHARACTERS_SCREENED]
    words = beginning.split()
    if fraction_passing(words, lambda word: word.lower() in _ENGLISH_WORDS) >= _MIN_ENGLISH_WORD_FRACTION:
        return False
    if _NON_LATIN_LETTER.search(beginning):
        return not _THREE_ASCII_WORDS.match(text)

    is_title_case = all(word.istitle() for word in words)
    return len(words) >= _MIN_WORDS_IN_A_SENTENCE and not is_title_case and not is_tag_list(text)
