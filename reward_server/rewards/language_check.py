"""Refuses to score references in another language with models that read only English."""

from collections.abc import Iterable, Sequence
from itertools import chain

from capcritic.common.errors import RequestError, needs_extra
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.english import foreign_language

_IMAGES_SAMPLED = 200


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
    with needs_extra("models"):
        language = foreign_language(texts)
        if language is None:
            return
        from capcritic.embedder.text.languages import cannot_read

    problems = []
    for name, setting, multilingual in readers:
        if cannot_read(name, setting, [text[:500] for text in texts]):
            problems.append(f"\n  {setting} is {name}. Set it to one that can, such as {multilingual}.")
    if problems:
        raise RequestError(
            f"The references seem to be in another language than English ('{language}'), which these models cannot "
            f"read:{''.join(dict.fromkeys(problems))}\nOr use chrf or cider, which need no model."
        )
