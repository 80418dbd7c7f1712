"""The routes' bodies, with their limits."""

import codecs
import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, Field, ValidationError, create_model

from capcritic.common import messages
from capcritic.common.completions import MAX_COMPLETION_CHARACTERS
from capcritic.common.completions.setting import Extract
from capcritic.common.errors import RequestError
from capcritic.common.message_base import Message
from capcritic.common.messages import Body, Name, References, ScoreItem, ScoreRequest, SetName
from capcritic.common.readers.options import Reading
from capcritic.reward_server.http import limits
from capcritic.reward_server.rewards.registry import OPTIONS, SetTables
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary

SETS = "/v1/reference-sets"
Completion = Annotated[str, Field(max_length=MAX_COMPLETION_CHARACTERS)]
IdKey = Annotated[str, Field(max_length=limits.ID_CHARACTERS)]
Weights = dict[Name, Annotated[float, Field(ge=-limits.WEIGHT, le=limits.WEIGHT)]]

if TYPE_CHECKING:
    _WithOptions = ScoreRequest
else:
    _options = {key: (field.annotation, field) for key, field in OPTIONS.items()}
    _WithOptions = create_model("_WithOptions", __base__=ScoreRequest, **_options)


def parse(kind: type[Body], body: bytes) -> Body:
    """As JSON, whatever the Content-Type says: `curl -d` calls it a form."""
    if len(body) > limits.COMMAS_PER_BODY and body.count(b",") > limits.COMMAS_PER_BODY:
        raise limits.Refusal(413, f"The body has over {limits.COMMAS_PER_BODY:,} values. Send vectors as base64.")
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise messages.explained(error) from None


def require_set_name(name: str) -> str:
    if not re.fullmatch(messages.SET_NAME, name):
        raise RequestError(f"{name!r:.80} is not a reference set's name, which is 32 hexadecimal digits.")
    return name


class LimitedRequest(_WithOptions, extra="forbid", title="ScoreRequest"):
    """The request, within the service's limits, and with each reward's options."""

    items: list[ScoreItem] = Field(max_length=limits.CAPTIONS_PER_REQUEST, fail_fast=True)
    rewards: Weights = Field(default_factory={"cider": 1.0}.copy, min_length=1, max_length=16)
    """Weights by reward name. Left out: `cider`; `critic` for long references; `image_match` for a set with none."""


class WithReferences(Message):
    reference_separator: Name | None = None
    """What stands between several references in one text, or "none" to take every text as it is."""
    extract: messages.ExtractField | None = None
    """False keeps every text as it is, and "tags" cuts only reasoning, tags and markers.

    A pattern's first group is a prediction's caption.
    """

    def reading(self, extract: Extract) -> Reading:
        """`extract` is the server's default."""
        own = extract if self.extract is None else self.extract
        return Reading.of(reference_separator=self.reference_separator, extract=own)


class NewSet(WithReferences, SetTables):
    references: dict[IdKey, References] = Field(default={}, min_length=1, max_length=limits.IMAGES_PER_SET)
    """By image id. A set of photos may have none."""
    images: Annotated[dict[IdKey, messages.EncodedPhoto], Field(max_length=limits.IMAGES_PER_SET)] | None = None
    """Each photo's file in base64, by image id, for the rewards that look at it."""
    label: Annotated[str, Field(max_length=200)] | None = None
    """For people to know it by. It is no part of the set's name, and creating the set again can change it."""
    tokenizer: Name | None = None
    """ptb, unicode, whitespace or simple. Left out: the server's, which by default is ptb if that can split them."""
    image_vectors: dict[IdKey, Annotated[list[float], Field(fail_fast=True)] | str] | None = None
    """For the hinge reward's similarity variant: each image's numbers, or base64 of them as little-endian float32."""
    ranked_as: SetName | None = None
    """The set whose space and bank `hinge` uses, as a validation split uses the training split's."""
    columns: dict[Name, dict[IdKey, Any]] | None = None
    """Further columns of the data, for the rewards that ask for them. Each has a value for every image, by id."""
    reward_settings: dict[Name, dict[str, Any]] | None = None
    """The settings that this set chooses for the operator's own rewards, by reward."""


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
    """Any that the server has as rewards. Left out: bleu, rouge_l and cider."""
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


class ServiceInfo(BaseModel):
    version: str
    scorer_version: int
    rewards: list[str]
    tokenizer: str
    reference_set: str | None = None
    fingerprints: dict[str, str] = Field(default_factory=dict)
    """Of each reward that has a model, settings or the operator's code."""
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Of capcritic's own rewards, those that no set can change."""
    needs: dict[str, list[str]] = Field(default_factory=dict)
    """What each reward reads besides the captions, such as `references`, `photo`, `prompt` or `column:NAME`."""


class Problem(BaseModel):
    detail: str
