"""The reward protocol as it goes over HTTP, with limits and pins, and the bodies of the other routes."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from capcritic.common.completions import MAX_COMPLETION_CHARACTERS, Extract
from capcritic.common.errors import DataError, RequestError
from capcritic.common.messages import AnswerItem, ExtractField, Message, RequestItem, RewardRequest
from capcritic.common.readers.cells import references_in
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS, MAX_CAPTIONS_PER_IMAGE, MAX_LINE_CHARACTERS
from capcritic.common.readers.options import Reading
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.service import limits
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary

SETS = "/v1/reference-sets"
SET_NAME = r"^[0-9a-f]{32}$"


def require_set_name(name: str) -> str:
    if not re.fullmatch(SET_NAME, name):
        raise RequestError(f"{name!r:.80} is not a reference set's name, which is 32 hexadecimal digits.")
    return name


def _id_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_references(value: Any) -> Any:
    """A text may be one reference, or a list that was written out. A null is a blank one, which is left out later."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or len(texts) > MAX_CAPTIONS_PER_IMAGE:
        return value
    if not all(text is None or (isinstance(text, str) and len(text) <= MAX_LINE_CHARACTERS) for text in texts):
        return value
    try:
        return [each for text in texts for each in references_in(text)]
    except DataError as error:
        raise ValueError(str(error).removesuffix(".")) from None


Caption = Annotated[str, Field(max_length=MAX_CAPTION_CHARACTERS)]
Completion = Annotated[str, Field(max_length=MAX_COMPLETION_CHARACTERS)]
References = Annotated[
    list[Caption],
    Field(min_length=1, max_length=MAX_CAPTIONS_PER_IMAGE, fail_fast=True),
    BeforeValidator(_as_references, json_schema_input_type=Annotated[list[Caption | None], Field(min_length=1)] | str),
]
IdKey = Annotated[str, Field(max_length=limits.ID_CHARACTERS)]
ImageId = Annotated[IdKey, BeforeValidator(_id_as_text, json_schema_input_type=IdKey | int)]
Name = Annotated[str, Field(max_length=100)]
SetName = Annotated[str, Field(pattern=SET_NAME)]
Weights = dict[Name, Annotated[float, Field(ge=-limits.WEIGHT, le=limits.WEIGHT)]]


class ScoreItem(RequestItem):
    """The captions to score for one image."""

    image_id: ImageId = ""
    """May be left out if the item has `references`."""
    captions: list[Completion] = Field(min_length=1, max_length=limits.CAPTIONS_PER_REQUEST, fail_fast=True)
    ended: Annotated[list[bool], Field(fail_fast=True)] | None = None
    """False for a caption that was cut off at the length limit. Left out: all of them ended."""
    baseline_caption: Completion | None = None
    """For the baselines `greedy` and `sample`."""
    references: References | None = None
    """Scored against in place of the image's own. The set still gives the document frequencies."""

    @model_validator(mode="after")
    def _names_its_references(self) -> Self:
        if not self.image_id and self.references is None:
            raise ValueError("an item needs an image_id or references")
        return self


class ScoreRequest(RewardRequest):
    items: list[ScoreItem] = Field(max_length=limits.CAPTIONS_PER_REQUEST, fail_fast=True)  # type: ignore[assignment]
    reference_set: SetName | None = None
    """Left out: the set that the server was started with."""
    rewards: Weights = Field(default={"cider": 1.0}, min_length=1, max_length=16)
    """Weights by reward name."""
    bad_endings: Annotated[list[Name], Field(max_length=1000, fail_fast=True)] | None = None
    """The words that `ending_penalty` looks for. Left out: English articles, prepositions and conjunctions."""
    scorer_version: int | None = None
    """A server with another version refuses the request."""
    encoder: Name | None = None
    """A fingerprint from an earlier answer. A server with another sentence encoder refuses to score `hinge`."""

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        if (count := sum(len(item.captions) for item in self.items)) > limits.CAPTIONS_PER_REQUEST:
            raise ValueError(f"it has {count:,} captions, and the limit is {limits.CAPTIONS_PER_REQUEST:,}")
        return self


class ScoreAnswer(BaseModel):
    items: list[AnswerItem]
    reference_set: str | None = None
    scorer_version: int
    encoder: str | None = None


class WithReferences(Message):
    reference_separator: Name | None = None
    """What stands between several references in one text, or "none" to take every text as it is."""
    extract: ExtractField | None = None
    """False keeps reasoning, tags and markers. A pattern's first group is a prediction's caption."""

    def reading(self, extract: Extract) -> Reading:
        """`extract` is the server's default."""
        own = extract if self.extract is None else self.extract
        return Reading.of(reference_separator=self.reference_separator, extract=own)


class NewSet(WithReferences):
    references: dict[IdKey, References] = Field(min_length=1, max_length=limits.IMAGES_PER_SET)
    """By image id."""
    label: Annotated[str, Field(max_length=200)] | None = None
    """For people to know it by. It is no part of the set's name, and creating the set again can change it."""
    tokenizer: Name | None = None
    """ptb, unicode, whitespace or simple. Left out: the server's, which by default is ptb if that can split them."""
    image_vectors: dict[IdKey, Annotated[list[float], Field(fail_fast=True)] | str] | None = None
    """For the hinge reward's similarity variant: each image's numbers, or base64 of them as little-endian float32."""
    hinge: RankingSettings | None = None
    """Left out: the server's, with the similarity variant if there are image vectors."""
    ranked_as: SetName | None = None
    """The set whose space and bank `hinge` uses, as a validation split uses the training split's."""


class SetList(BaseModel):
    reference_sets: list[SetSummary]
    damaged: list[DamagedSet] = Field(default_factory=list)
    """Each can be deleted, or created again."""


class EvaluateRequest(WithReferences):
    predictions: dict[IdKey, Completion] = Field(min_length=1, max_length=limits.IMAGES_PER_SET)
    """One caption by image id."""
    references: Annotated[dict[IdKey, References], Field(min_length=1, max_length=limits.IMAGES_PER_SET)] | None = None
    """Left out: those of `reference_set`."""
    reference_set: SetName | None = None
    """Left out: the set that the server was started with."""
    frozen_idf: bool = False
    """Take CIDEr's document frequencies from the whole of `reference_set`, and not from the images that are scored."""
    metrics: Annotated[list[Name], Field(max_length=16)] | None = None
    """Of bleu, rouge_l, cider (the default three) and chrf."""
    tokenizer: Name | None = None
    """Left out: the set's, or else the server's."""
    per_image: bool = False


class EvaluateAnswer(BaseModel):
    scores: dict[str, float]
    signature: str
    warnings: list[str]
    read: str = ""
    per_image: dict[str, dict[str, float]] | None = None


class OpenRlhfRequest(BaseModel):
    """Parallel lists. Other keys are ignored, since a later OpenRLHF may send more."""

    query: list[str] = Field(max_length=limits.CAPTIONS_PER_REQUEST, fail_fast=True)
    prompts: list[str] = Field(fail_fast=True)
    labels: list[Any]


class OpenRlhfAnswer(BaseModel):
    """Numbers for one query, as OpenRLHF's executor takes them, and lists for any other count."""

    rewards: float | list[float]
    scores: float | list[float]
    extra_logs: dict[str, float | list[float]]


class EncoderInfo(BaseModel):
    name: str
    layers: int
    fingerprint: str


class ServiceInfo(BaseModel):
    version: str
    scorer_version: int
    rewards: list[str]
    tokenizer: str
    reference_set: str | None = None
    encoder: EncoderInfo | None = None


class Problem(BaseModel):
    detail: str
