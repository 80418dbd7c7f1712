"""Guesses what a column holds from its name. `roles` and `keys` then check the guess against its values."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

# These two lists are in order of preference: the first name that a table has is used.
PHOTO_NAMES = (
    "image file_name filename image_name imagename image_path imagepath image_file image_filename img img_path "
    "file_path filepath file path photo images img_name img_file picture image_url img_url coco_url url jpg png "
    "video video_path video_name audio audio_path fname"
).split()
IMAGE_ID_NAMES = (
    "image_id cocoid imageid img_id imgid coco_id image_ids photo_id image_key video_id videoid youtube_id ytid "
    "clip_id audio_id"
).split()

_ID_WORDS = frozenset("id ids key uid uuid identifier".split())
_CAPTION_WORDS = frozenset(
    "caption captions cap caps comment sentence sentences raw text texts txt description descriptions report answer "
    "answers assistant conversation conversations messages".split()
)
_PREDICTION_WORDS = frozenset(
    "prediction predictions predicted predict pred preds generated generation generations gen hypothesis hypotheses "
    "hyp hyps hypo candidate candidates cand".split()
)
_OUTPUT_WORDS = frozenset("output outputs response responses resps completion completions result".split())
_REFERENCE_WORDS = frozenset("reference references ref refs truth truths groundtruth gt gts gold golden".split())
_TARGET_WORDS = frozenset("target targets label labels human original true actual real expected solution".split())
_QUALIFIER_WORDS = frozenset("ground model filtered str strs".split())
_PROMPT_WORDS = frozenset("prompt prompts question instruction query input system user context problem".split())
_NEGATIVE_EXAMPLE_WORDS = frozenset("negative negatives neg foil false wrong distractor rejected".split())
_LANGUAGE_OR_SYSTEM_WORDS = frozenset(
    "lang language locale model system method engine captioner generator checkpoint ckpt epoch machine synthetic "
    "generated human".split()
)
# A column whose name ends in one of these words is metadata about a caption, such as `caption_length`.
_METADATA_WORDS = _ID_WORDS | frozenset(
    "prompt question instruction reasoning thought thinking rationale explanation path file url time at date class "
    "category type score len length count number tokens name config error license source split".split()
)
_KNOWN_WORDS = _CAPTION_WORDS | _PREDICTION_WORDS | _OUTPUT_WORDS | _REFERENCE_WORDS | _TARGET_WORDS | _QUALIFIER_WORDS
# The first alternative is the empty name, which pandas gives its index in a CSV file.
_match_row_number_name = re.compile(r"|index|idx|no|nr|row|number|unnamed_\d+|level_0|index_level_0").fullmatch


class NameHint(Enum):
    """The kind of text that a column's name suggests."""

    PREDICTION = auto()
    OUTPUT = auto()
    """Text that is a model's output in a file of results, but is the caption to learn in instruction data."""
    REFERENCE = auto()
    TARGET = auto()
    """Text that is never a prediction, though it may not be the references."""
    CAPTION = auto()
    UNKNOWN = auto()
    NO_CAPTION = auto()


# A name gets the hint of the first of these sets that has one of its words.
_HINTS_BY_PRIORITY = (
    (_REFERENCE_WORDS, NameHint.REFERENCE),
    (_PREDICTION_WORDS, NameHint.PREDICTION),
    (_TARGET_WORDS, NameHint.TARGET),
    (_OUTPUT_WORDS, NameHint.OUTPUT),
    (_PROMPT_WORDS, NameHint.NO_CAPTION),
    (_CAPTION_WORDS, NameHint.CAPTION),
)


class NameInfo(NamedTuple):
    """What a column's name says about the text in it."""

    hint: NameHint
    exact: bool
    """Whether the name has only known words, as `generated_caption` does and `blip_caption` does not."""
    stem: str
    """The name without any number at its end. `caption` and `caption_2` have the same stem."""


@lru_cache(4096)
def normalize_column_name(name: str) -> str:
    """Returns the name in snake case: `imageId`, `Image ID` and `image-id` all give `image_id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return "_".join(re.findall(r"[^\W_]+", spaced.lower()))


def is_nested(name: str) -> bool:
    """Returns whether the name is a nested field's, such as `doc.image_id`.

    `caption.1` is not nested: it is pandas' name for a second `caption` column.
    """
    return "." in name and name.rpartition(".")[2][:1].isalpha()


def innermost_key(name: str) -> str:
    """Returns the last key of a nested column's name, or else the whole name, in snake case."""
    return normalize_column_name(name.rpartition(".")[2] if is_nested(name) else name)


@lru_cache(4096)
def classify_name(name: str) -> NameInfo:
    """Returns what a column's name says about the text in it."""
    stem = re.sub(r"(?:_?\d{1,4}){1,2}$", "", normalize_column_name(name)[:200])
    words = set(stem.split("_"))
    last_word = stem.rpartition("_")[2]

    is_predicted_label = bool(words & _PREDICTION_WORDS) and "label" in last_word
    if last_word in _METADATA_WORDS or words & _NEGATIVE_EXAMPLE_WORDS or is_predicted_label:
        return NameInfo(NameHint.NO_CAPTION, exact=False, stem=stem)

    hint = next((hint for hint_words, hint in _HINTS_BY_PRIORITY if words & hint_words), NameHint.UNKNOWN)
    if hint in (NameHint.UNKNOWN, NameHint.NO_CAPTION):
        return NameInfo(hint, exact=False, stem=stem)

    innermost_words = set(re.sub(r"\d+", "", innermost_key(name)).split("_")) - {""}
    has_only_known_words = (innermost_words or words) <= _KNOWN_WORDS
    return NameInfo(hint, exact=has_only_known_words, stem=stem)


def is_caption_name(name: str) -> bool:
    """Returns whether the name suggests captions of any kind, be they predictions or references."""
    return classify_name(name).hint not in (NameHint.UNKNOWN, NameHint.NO_CAPTION)


def is_image_name(name: str) -> bool:
    """Returns whether the name is commonly used for a column of photos or of image ids."""
    key = innermost_key(name)
    return key in PHOTO_NAMES or key in IMAGE_ID_NAMES


def is_language_or_system_name(name: str) -> bool:
    """Returns whether the name is like `lang`, `model_name` or `is_synthetic`, and not like `model_score`."""
    words = innermost_key(name).split("_")
    while len(words) > 1 and words[-1] in ("name", "id", "code", "version", "type"):
        words.pop()
    return words[-1].removesuffix("s") in _LANGUAGE_OR_SYSTEM_WORDS


def is_row_number_name(name: str) -> bool:
    """Returns whether the name is commonly used for row numbers, such as `index` or `Unnamed: 0`."""
    return bool(_match_row_number_name(innermost_key(name)))


def is_id_name(name: str) -> bool:
    """Returns whether the name suggests ids, of images or of anything else."""
    key = innermost_key(name)
    return is_image_name(name) or is_row_number_name(name) or key.rpartition("_")[2] in _ID_WORDS or key == "name"
