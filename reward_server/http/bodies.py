"""The request and response bodies of the routes, with their size limits.

The models' docstrings are the descriptions in the OpenAPI document, so they are written for the author of a client.
"""

import codecs
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from capcritic.common import messages
from capcritic.common.completions import MAX_COMPLETION_CHARACTERS
from capcritic.common.completions.setting import Extract
from capcritic.common.message_base import Message
from capcritic.common.messages import Body, Name, NameOrLabel, References, ScoreItem, ScoreRequest
from capcritic.common.readers.options import ReadOptions
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.limits import MAX_IMAGES_PER_SET, HttpError
from capcritic.reward_server.rewards.registry import REQUEST_OPTION_FIELDS, SetTables
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary

SETS_PATH = "/v1/reference-sets"

_Completion = Annotated[str, Field(max_length=MAX_COMPLETION_CHARACTERS)]
_ImageId = Annotated[str, Field(max_length=limits.MAX_ID_CHARACTERS)]
_Weight = Annotated[float, Field(ge=-limits.MAX_REWARD_WEIGHT, le=limits.MAX_REWARD_WEIGHT)]

# This is `ScoreRequest` with a field for each option that a built-in reward declares. Type checkers cannot follow a
# class that is built at run time, so they see the plain `ScoreRequest`.
if TYPE_CHECKING:
    _RequestWithRewardOptions = ScoreRequest
else:
    _option_fields = {name: (field.annotation, field) for name, field in REQUEST_OPTION_FIELDS.items()}
    _RequestWithRewardOptions = create_model("_RequestWithRewardOptions", __base__=ScoreRequest, **_option_fields)


def parse_body(model: type[Body], body: bytes) -> Body:
    """Returns a request's body as an instance of `model`. Raises `RequestError` if the body is invalid.

    The body is read as JSON whatever its Content-Type, because `curl -d` labels it as a form.
    """
    max_commas = limits.MAX_COMMAS_PER_BODY
    if len(body) > max_commas and body.count(b",") > max_commas:
        raise HttpError(413, f"The body has over {max_commas:,} values. Send vectors as base64.")
    try:
        return model.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise messages.to_request_error(error) from None


class _OpenMessage(BaseModel):
    """A body whose unknown fields are ignored, since a later version of the sender may add some."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class LimitedRequest(_RequestWithRewardOptions, extra="forbid", title="ScoreRequest"):
    """A request to score captions, with the rewards to use and their options."""

    items: list[ScoreItem] = Field(max_length=limits.MAX_CAPTIONS_PER_REQUEST, fail_fast=True)
    """The captions to score, with one item for each image."""
    rewards: dict[Name, _Weight] = Field(default_factory=lambda: {"cider": 1.0}, min_length=1, max_length=16)
    """The weight of each reward, by name.

    The default is `cider`, or `critic` if the references are long, or `fact_check` for a set without references.
    """


class _RequestWithReferences(Message):
    """The base of requests that carry references. Its fields say how a request's texts are read."""

    reference_separator: Name | None = None
    """The mark between several references in one string. With "none", no string is split."""
    extract: messages.ExtractField | None = None
    """The choice of what to remove from each text before it is used. The default is the server's setting.

    With `false`, nothing is removed. With "tags", only reasoning, tags and markers are removed. Any other pattern is a
    regular expression, whose first group is the caption inside a prediction.
    """

    def reading_options(self, default_extract: Extract) -> ReadOptions:
        """Returns the options for reading this request's texts. `default_extract` is the server's setting."""
        extract = default_extract if self.extract is None else self.extract
        return ReadOptions.from_keywords(reference_separator=self.reference_separator, extract=extract)


class NewSet(_RequestWithReferences, SetTables):
    """The content of a new reference set. It must have `references`, `images` or both."""

    references: dict[_ImageId, References] = Field(default={}, min_length=1, max_length=MAX_IMAGES_PER_SET)
    """The reference captions of each image, by image id. A set that has `images` may leave them out."""
    images: Annotated[dict[_ImageId, messages.EncodedPhoto], Field(max_length=MAX_IMAGES_PER_SET)] | None = None
    """The photos' files in base64, by image id, for rewards that look at the photo."""
    label: Annotated[str, Field(max_length=messages.MAX_LABEL_CHARACTERS)] | None = None
    """Any text that helps you recognise the set. To change it, create the set again: the set's name stays the same."""
    tokenizer: Name | None = None
    """The set's tokenizer: `ptb`, `unicode`, `whitespace` or `simple`.

    The default is the server's tokenizer. If the server names no tokenizer either, the default is `ptb`, provided that
    `ptb` can split the references.
    """
    image_vectors: dict[_ImageId, Annotated[list[float], Field(fail_fast=True)] | str] | None = None
    """A feature vector for each image, by image id, for the `similarity` variant of the `hinge` reward.

    A vector is a list of numbers, or those numbers as little-endian float32 in base64.
    """
    ranked_as: NameOrLabel | None = None
    """The name of another set, whose embedding space and bank the `hinge` reward uses for this set too.

    For example, a validation set names its training set here.
    """
    columns: dict[Name, dict[_ImageId, Any]] | None = None
    """Further columns of the data, by name, for rewards that ask for them.

    Each column has a value for every image, by id.
    """
    reward_settings: dict[Name, dict[str, Any]] | None = None
    """This set's settings for the custom rewards that the server was started with, by reward name."""


class SetList(_OpenMessage):
    """The reference sets in the server's store."""

    reference_sets: list[SetSummary]
    """A summary of each set that can be used."""
    damaged: list[DamagedSet] = Field(default_factory=list)
    """The sets whose stored data cannot be read. Delete each of them, or create it again."""


class EvaluateRequest(_RequestWithReferences):
    """A request for the corpus scores of one system's captions."""

    predictions: dict[_ImageId, _Completion] = Field(min_length=1, max_length=MAX_IMAGES_PER_SET)
    """The system's caption for each image, by image id."""
    references: Annotated[dict[_ImageId, References], Field(min_length=1, max_length=MAX_IMAGES_PER_SET)] | None = None
    """The reference captions of each image, by image id. The default is the references of `reference_set`."""
    reference_set: NameOrLabel | None = None
    """The name of a stored reference set. The default is the set that the server was started with."""
    frozen_idf: bool = False
    """Whether CIDEr's document frequencies come from all of `reference_set`, instead of from the scored images only."""
    metrics: Annotated[list[Name], Field(max_length=16)] | None = None
    """The metrics to compute, out of the rewards that the server has. The default is `bleu`, `rouge_l` and `cider`."""
    tokenizer: Name | None = None
    """The tokenizer to use.

    The default is the reference set's tokenizer, or the server's tokenizer if no set is used.
    """
    per_image: bool = False
    """Whether to return each image's scores as well."""


class EvaluateAnswer(_OpenMessage):
    """The corpus scores of one system's captions."""

    scores: dict[str, float]
    """The score of the whole corpus, by metric, on pycocoevalcap's scale."""
    signature: str
    """A record of how the scores were computed, to quote beside them."""
    warnings: list[str]
    """Warnings about anything in the input that may make the scores misleading."""
    read: str = ""
    """A description of the input, as the server understood it."""
    per_image: dict[str, dict[str, float]] | None = None
    """The scores by image id and then by metric. They are present if the request set `per_image`."""
    reference_set: str | None = None
    """The name of the stored set that was used, if any was."""


class OpenRlhfRequest(_OpenMessage):
    """OpenRLHF's request for rewards: three lists with one entry for each sample.

    Other keys are ignored, since a later OpenRLHF may send more.
    """

    query: list[str] = Field(max_length=limits.MAX_CAPTIONS_PER_REQUEST, fail_fast=True)
    """The prompt and response of each sample, decoded together as one text."""
    prompts: list[str] = Field(fail_fast=True)
    """The prompt of each sample."""
    labels: list[Any]
    """The label of each sample, which is its image's id or its references."""


class OpenRlhfAnswer(_OpenMessage):
    """The rewards, in OpenRLHF's format.

    Each value is a number if the request had exactly one query, as OpenRLHF's executor expects, and otherwise a list.
    """

    rewards: float | list[float]
    """The reward of each query."""
    scores: float | list[float]
    """The same values as `rewards`."""
    extra_logs: dict[str, float | list[float]]
    """Values for OpenRLHF to log, by name, such as each reward before it is weighted."""


class ServiceInfo(_OpenMessage):
    """The server's versions, its default reference set, and the rewards that it serves."""

    version: str
    """The version of capcritic."""
    scorer_version: int
    """The version of the scoring code, which a request to /v1/score can pin."""
    rewards: list[str]
    """The names of the rewards that a request can ask for."""
    tokenizer: str
    """The tokenizer of the default reference set, or the server's tokenizer if there is no default set."""
    reference_set: str | None = None
    """The name of the default reference set, if there is one."""
    fingerprints: dict[str, str] = Field(default_factory=dict)
    """The fingerprint of each reward that has a model, settings or custom code, by reward name."""
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The settings of each built-in reward that the server fixes, and that no reference set can change."""
    needs: dict[str, list[str]] = Field(default_factory=dict)
    """What each reward reads besides the captions, such as `references`, `photo`, `prompt` or `column:NAME`."""


class Problem(_OpenMessage):
    """The body of every error response."""

    detail: str
    """The cause of the error."""
