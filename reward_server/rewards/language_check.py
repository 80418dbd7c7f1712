"""Refuses to score references in another language with models that read only English."""

from collections.abc import Iterable, Sequence
from itertools import chain

import regex

from capcritic.common.errors import RequestError, needs_extra
from capcritic.common.readers.prose import is_a_tag_list, share
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.english import foreign_language

_IMAGES_SAMPLED = 200
_NOTABLE_SHARE = 0.25
# Other languages seldom have these words, and an English sentence seldom lacks them for long.
_ENGLISH_WORDS = frozenset("the of and with at that from their while next".split())
_SHARE_OF_ENGLISH_WORDS = 0.08
_FEWEST_WORDS = 4
_has_another_script = regex.compile(r"[^\P{L}\p{Latin}]").search
_opens_in_ascii = regex.compile(r"(?:[A-Za-z'-]+,? ){3}").match


def require_readable(rewards: Iterable[Reward], references: Sequence[Sequence[str]]) -> None:
    """Only the references are judged, which are by image. A policy may write anything, and is scored as it is."""
    if not references:
        return
    models = [model for reward in rewards for model in reward.models]
    readers = [model.reads_text_as for model in models if model.reads_text_as]
    if not readers:
        return
    images = range(0, len(references), len(references) // _IMAGES_SAMPLED + 1)
    texts = [*chain.from_iterable(references[image][:2] for image in images)]
    doubtful = [text for text in texts if _may_be_foreign(text)]
    if not doubtful or len(doubtful) < _NOTABLE_SHARE * len(texts):
        return
    with needs_extra("models"):
        language = foreign_language(doubtful)
        if language is None:
            return
        from capcritic.embedder.text.languages import cannot_read

    problems = []
    for name, setting, multilingual in readers:
        if cannot_read(name, setting, [text[:500] for text in doubtful]):
            problems.append(f"\n  {setting} is {name}. Set it to one that can, such as {multilingual}.")
    if problems:
        raise RequestError(
            f"The references seem to be in another language than English ('{language}'), which these models cannot "
            f"read:{''.join(dict.fromkeys(problems))}\nOr use chrf or cider, which need no model."
        )


def _may_be_foreign(text: str) -> bool:
    """English captions quote signs, and name people, species and dishes. A classifier takes those for foreign."""
    words = text[:1000].split()
    if share(words, lambda word: word.lower() in _ENGLISH_WORDS) >= _SHARE_OF_ENGLISH_WORDS:
        return False
    if _has_another_script(text[:1000]):
        return not _opens_in_ascii(text)
    is_a_title = all(map(str.istitle, words))
    return len(words) >= _FEWEST_WORDS and not is_a_title and not is_a_tag_list(text)
