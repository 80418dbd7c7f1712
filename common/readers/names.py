"""What the name of a column suggests about it. Its values have the last word, in `roles` and `keys`."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

# In these two lists, the first name that a table has is taken.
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
_COUNTER_NAME = re.compile(r"|index|idx|no|nr|row|number|unnamed_\d+|level_0|index_level_0").fullmatch
_CAPTION_WORDS = frozenset(
    "caption captions cap caps comment sentence sentences raw text texts txt description descriptions report answer "
    "answers assistant conversation conversations messages".split()
)
_PREDICTED = frozenset(
    "prediction predictions predicted predict pred preds generated generation generations gen hypothesis hypotheses "
    "hyp hyps hypo candidate candidates cand".split()
)
_OUTPUT = frozenset("output outputs response responses resps completion completions result".split())
_REFERENCE = frozenset("reference references ref refs truth truths groundtruth gt gts gold golden".split())
_TARGET = frozenset("target targets label labels human original true actual real expected solution".split())
_QUALIFIERS = frozenset("ground model filtered str strs".split())
_PROMPT = frozenset("prompt prompts question instruction query input system user context problem".split())
_WRONG_ON_PURPOSE = frozenset("negative negatives neg foil false wrong distractor rejected".split())
_LANGUAGE_OR_SYSTEM = frozenset(
    "lang language locale model system method engine captioner generator checkpoint ckpt epoch machine synthetic "
    "generated human".split()
)
# A name that ends in one of these tells about a caption, and holds none.
_ABOUT = _ID_WORDS | frozenset(
    "prompt question instruction reasoning thought thinking rationale explanation path file url time at date class "
    "category type score len length count number tokens name config error license source split".split()
)


class Hint(Enum):
    PREDICTION = auto()
    OUTPUT = auto()
    """A model's in a file of results, but the caption to learn in instruction data."""
    REFERENCE = auto()
    TARGET = auto()
    """Never a prediction, though not surely the references."""
    CAPTION = auto()
    UNKNOWN = auto()
    NO_CAPTION = auto()


class TextName(NamedTuple):
    hint: Hint
    exact: bool
    """It has no word but those that are known here: `generated_caption`, but not `blip_caption`."""
    stem: str
    """Without any number at its end, and so the same for `caption` and `caption_2`."""


@lru_cache(4096)
def plain(name: str) -> str:
    """`imageId`, `Image ID` and `image-id` are all `image_id`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_nested(name: str) -> bool:
    """`doc.image_id` is. `caption.1`, which is pandas' name for a second `caption`, is not."""
    return "." in name and name.rpartition(".")[2][:1].isalpha()


def last_part(name: str) -> str:
    """Of a nested column, the innermost key."""
    return plain(name.rpartition(".")[2] if is_nested(name) else name)


@lru_cache(4096)
def text_name(name: str) -> TextName:
    stem = re.sub(r"(?:_?\d{1,4}){1,2}$", "", plain(name)[:200])
    words = stem.split("_")
    present = set(words)
    own_words = set(re.sub(r"\d+", "", last_part(name)).split("_")) - {""} or present
    exact = own_words <= _CAPTION_WORDS | _PREDICTED | _OUTPUT | _REFERENCE | _TARGET | _QUALIFIERS
    if words[-1] in _ABOUT or present & _WRONG_ON_PURPOSE or (present & _PREDICTED and "label" in words[-1]):
        return TextName(Hint.NO_CAPTION, False, stem)
    in_order = [
        (_REFERENCE, Hint.REFERENCE),
        (_PREDICTED, Hint.PREDICTION),
        (_TARGET, Hint.TARGET),
        (_OUTPUT, Hint.OUTPUT),
        (_PROMPT, Hint.NO_CAPTION),
        (_CAPTION_WORDS, Hint.CAPTION),
    ]
    hint = next((hint for known, hint in in_order if present & known), Hint.UNKNOWN)
    return TextName(hint, exact and hint not in (Hint.UNKNOWN, Hint.NO_CAPTION), stem)


def names_captions(name: str) -> bool:
    return text_name(name).hint not in (Hint.UNKNOWN, Hint.NO_CAPTION)


def names_images(name: str) -> bool:
    return last_part(name) in PHOTO_NAMES or last_part(name) in IMAGE_ID_NAMES


def names_a_language_or_system(name: str) -> bool:
    """As `lang`, `model_name` and `is_synthetic` do, and `model_score` does not."""
    words = last_part(name).split("_")
    while len(words) > 1 and words[-1] in ("name", "id", "code", "version", "type"):
        words.pop()
    return words[-1].removesuffix("s") in _LANGUAGE_OR_SYSTEM


def names_a_counter(name: str) -> bool:
    return bool(_COUNTER_NAME(last_part(name)))


def names_ids(name: str) -> bool:
    """Of images, or of anything else."""
    own = last_part(name)
    return names_images(name) or names_a_counter(name) or own.rpartition("_")[2] in _ID_WORDS or own == "name"
