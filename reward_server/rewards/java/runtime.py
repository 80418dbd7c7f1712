"""Finding Java and the jars, and what text they may be given."""

import re
import shutil
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError, RewardError, needs_extra
from capcritic.reward_server.rewards.base import Batch

# In a locale with a decimal comma, METEOR cannot read back the numbers that it wrote.
_PINNED_LOCALE = ["-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]
# Line breaks, other control characters, and halves of characters.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_CAPTIONS_SAMPLED = 200
# How much likelier than English another language must be. On a few words, the classifier is often wrong.
_ODDS_AGAINST_ENGLISH = 300


def java_command(metric: str) -> list[str]:
    java = shutil.which("java")
    if java is None:
        raise RewardError(
            f"{metric} needs Java, and there is no 'java' on the PATH. Install a runtime (conda install -c "
            "conda-forge openjdk=11, or apt install default-jre-headless), or leave it out: BLEU, ROUGE-L, CIDEr and "
            "chrF need none."
        )
    return [java, *_PINNED_LOCALE]


def jar_folder(name: str) -> Path:
    """Found without importing pycocoevalcap, whose SPICE class starts a download."""
    with needs_extra("java"):
        for package in ("py3langid", "pycocoevalcap"):
            if (spec := find_spec(package)) is None:
                raise ModuleNotFoundError(name=package)
    assert spec is not None
    return Path(next(iter(spec.submodule_search_locations or ()))) / name


def sanitized(text: str) -> str:
    """One line that holds no separator of the jars' protocols."""
    return re.sub(" +", " ", _UNSAFE.sub(" ", text).replace("|||", "")).strip(" ")


def english_tokens(batch: Batch, metric: str) -> tuple[list[str], list[list[str]]]:
    """The captions, and each one's references."""
    require_english([*chain.from_iterable(batch.references)], "references", metric)
    require_english(batch.captions, "predictions", metric)
    by_image = [batch.data.tokenized[start:stop] for start, stop in pairwise(batch.data.image_starts)]
    return batch.tokenized, [by_image[number] for number in batch.numbers]


def require_english(captions: Sequence[str], what: str, metric: str) -> None:
    """By the distinct words of a sample, so that a model that repeats itself is not taken for a foreign one."""
    sample = captions[:: len(captions) // _CAPTIONS_SAMPLED + 1]
    words = dict.fromkeys(word for text in sample for word in text.lower().split()[:100])
    ranking = _language_identifier().rank(" ".join(words))
    (language, likeliest), english = ranking[0], dict(ranking)["en"]
    if likeliest > _ODDS_AGAINST_ENGLISH * english:
        raise DataError(
            f"{metric} is for English only, and the {what} seem to be in another language ('{language}'). "
            "Use chrF, or CIDEr with the unicode tokenizer."
        )


@cache
def _language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
