"""The messages of the reward protocol: one request and one answer, whichever back end carries them.

The docstrings of the messages and their fields are published in the service's OpenAPI document.
"""

import base64
from concurrent.futures import Future
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from capcritic.common.completions.setting import Extract, parse_extract_setting
from capcritic.common.errors import DataError, RequestError, SettingError
from capcritic.common.explanations import Explanation
from capcritic.common.message_base import Message
from capcritic.common.photos import Photo
from capcritic.common.readers.cells import parse_references
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS, MAX_CAPTIONS_PER_IMAGE, MAX_LINE_CHARACTERS
from capcritic.common.token_choices import TokenChoices

SET_NAME_PATTERN = r"^[0-9a-f]{32}$"
MAX_LABEL_CHARACTERS = 200
# pydantic can only list all of its errors at once, which takes too much time and memory above this many errors.
_MAX_ERRORS_LISTED = 200_000

Body = TypeVar("Body", bound=BaseModel)
Baseline = Literal["greedy", "sample", "leave-one-out", "group"]
Credit = Literal["caption", "word", "clause"]

# These baselines subtract the reward of one further caption. The other baselines compare an image's captions with each
# other.
CAPTION_BASELINES: tuple[Baseline, ...] = ("greedy", "sample")


def _validate_extract(value: Extract) -> Extract:
    try:
        return parse_extract_setting(value)
    except SettingError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def _parse_references(value: Any) -> Any:
    """Returns an image's references as a flat list. A value of the wrong type or size is left for pydantic to reject.

    A string may be one reference, or a list that was written out. A null is a blank reference, which is dropped later.
    """
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or len(texts) > MAX_CAPTIONS_PER_IMAGE:
        return value
    for text in texts:
        is_valid = text is None or (isinstance(text, str) and len(text) <= MAX_LINE_CHARACTERS)
        if not is_valid:
            return value

    references: list[str] = []
    try:
        for text in texts:
            references.extend(parse_references(text))
    except DataError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    return references


def _parse_photo(value: Any) -> Photo:
    """Accepts a `Photo`, a file's bytes, or base64. A string is never read as a path, so no request can name a file."""
    if isinstance(value, Photo):
        return value

    try:
        content = base64.b64decode(value, validate=True) if isinstance(value, str) else value
    except ValueError:
        content = None
    if not isinstance(content, bytes) or not content:
        raise ValueError("it must be a photo's file in base64, and not a path or a URL")
    return Photo.from_file(content)


def _photo_to_base64(photo: Photo) -> str:
    return base64.b64encode(photo.read()).decode()


def _parse_image_id(value: Any) -> Any:
    """Converts an integer id to a string. A boolean is not converted, and so is rejected."""
    return str(value) if type(value) is int else value


ExtractField = Annotated[Extract, pydantic.AfterValidator(_validate_extract)]
Name = Annotated[str, Field(max_length=100)]
NameOrLabel = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_CHARACTERS)]
"""A reference set's name, which is its hash, or on a service, the label that it was given."""

_Reference = Annotated[str, Field(max_length=MAX_CAPTION_CHARACTERS)]
_UnparsedReferences = Annotated[list[_Reference | None], Field(min_length=1)] | str
References = Annotated[
    list[_Reference],
    Field(min_length=1, max_length=MAX_CAPTIONS_PER_IMAGE, fail_fast=True),
    BeforeValidator(_parse_references, json_schema_input_type=_UnparsedReferences),
]

_ImageId = Annotated[str, BeforeValidator(_parse_image_id, json_schema_input_type=str | int)]
EncodedPhoto = Annotated[
    Photo,
    pydantic.PlainValidator(_parse_photo, json_schema_input_type=str),
    pydantic.PlainSerializer(_photo_to_base64),
]


class ScoreItem(Message):
    """The captions to score for one image."""

    image_id: _ImageId = ""
    """The image's id in the reference set. It may be left out if the item has everything that its rewards need."""
    captions: list[str] = Field(min_length=1, fail_fast=True)
    """The captions to score. Each may be a model's whole completion, from which the caption is extracted."""
    ended: Annotated[list[bool], Field(fail_fast=True)] | None = None
    """Whether each caption ended by itself, and was not cut off at the length limit. By default, all captions ended."""
    baseline_caption: str | None = None
    """The caption whose reward is the baseline.

    The baselines `greedy` and `sample` need it, and other baselines reject it.
    """
    baseline_ended: bool = True
    """Whether the baseline caption ended by itself."""
    references: References | None = None
    """References to use in place of the image's stored references.

    The reference set still gives the document frequencies.
    """
    image: EncodedPhoto | None = None
    """The photo's file in base64, for the rewards that look at it."""
    prompts: Annotated[list[str], Field(fail_fast=True)] | None = None
    """The prompt that each caption answers, for the rewards that ask for it."""
    columns: dict[Name, list[Any]] | None = None
    """Further columns of the data, for the rewards that ask for them. Each column has a value for each caption."""
    choices: Annotated[list[TokenChoices], Field(fail_fast=True)] | None = None
    """The tokens of each caption, with their likeliest alternatives. The credit "word" needs them."""

    @model_validator(mode="after")
    def _require_one_entry_per_caption(self) -> Self:
        if self.ended is not None and len(self.ended) != len(self.captions):
            raise ValueError(f"'ended' has {len(self.ended)} flags for {len(self.captions)} captions")
        if self.prompts is not None and len(self.prompts) != len(self.captions):
            raise ValueError(f"'prompts' has {len(self.prompts)} prompts for {len(self.captions)} captions")
        if self.choices is not None and len(self.choices) != len(self.captions):
            raise ValueError(f"'choices' has {len(self.choices)} entries for {len(self.captions)} captions")
        for name, values in (self.columns or {}).items():
            if len(values) != len(self.captions):
                raise ValueError(f"the column {name!r} has {len(values)} values for {len(self.captions)} captions")
        return self

    def continuation_count(self) -> int:
        """Returns the most unfinished captions that credit by word scores for this item."""
        return sum(caption.continuation_count() for caption in self.choices or ())


class ScoreRequest(Message):
    """A request to score captions, grouped by image."""

    model_config = ConfigDict(extra="allow")  # Any other field is an option that some reward declares.

    items: list[ScoreItem]
    """The images, each with its captions."""
    reference_set: NameOrLabel | None = None
    """The name of the reference set to score against. By default, it is the set that the server was started with."""
    rewards: dict[str, float] = Field(default={"cider": 1.0}, min_length=1)
    """The weight of each reward, by name. If the references are long, a service's default is `critic` instead."""
    baseline: Baseline | None = None
    """The baseline to subtract from the rewards. Without one, the answer has no advantages."""
    credit: Credit = "caption"
    """What gets an advantage beside each caption: each token with "word", or each clause with "clause".

    "clause" needs a `baseline`. "word" needs the baseline `leave-one-out`, and the `choices` of every item.
    """
    end_token: bool = False
    """Whether to score the end of each caption as one more word. Training turns this on, and evaluation never does."""
    extract: ExtractField = True
    """How to find the caption in a completion.

    True removes any prompt, reasoning, wrappers and special tokens. "tags" removes only reasoning, answer tags and
    special tokens. False keeps everything. Any other string is a regular expression whose first group is the caption.
    """
    filler_penalty: bool = True
    """Whether to penalise text that no reward sees: runs of symbols, emoji or tags, and words outside the answer."""
    explain: bool = False
    """Whether to explain what is wrong with each caption.

    The explanations come from the first reward that can give them.
    """
    check_language: bool = True
    """Whether to reject the items' own `references` if they are in a language that a reward's model cannot read.

    A trainer needs this check only for its first batch.
    """
    scorer_version: int | None = None
    """The `scorer_version` of an earlier answer. A server with another version rejects the request."""
    encoder: Name | None = None
    """The `encoder` of an earlier answer. A server with other models or code for these rewards rejects the request."""

    @model_validator(mode="after")
    def _require_inputs_of_credit(self) -> Self:
        if self.credit == "clause" and self.baseline is None:
            raise ValueError("credit 'clause' gives advantages, so it needs a baseline")
        if self.credit == "word" and self.baseline != "leave-one-out":
            raise ValueError("credit 'word' needs the baseline 'leave-one-out'")

        for item in self.items:
            if self.credit == "word" and item.choices is None:
                raise ValueError(f"image {item.image_id}: credit 'word' needs the choices of each caption")
            if self.credit != "word" and item.choices is not None:
                raise ValueError(f"image {item.image_id}: only credit 'word' takes choices")
        return self

    @model_validator(mode="after")
    def _require_items_to_suit_baseline(self) -> Self:
        needs_baseline_caption = self.baseline in CAPTION_BASELINES
        compares_captions = self.baseline is not None and not needs_baseline_caption
        for item in self.items:
            has_baseline_caption = item.baseline_caption is not None
            if has_baseline_caption != needs_baseline_caption:
                verb = "needs a" if needs_baseline_caption else "takes no"
                raise ValueError(f"image {item.image_id}: baseline {self.baseline} {verb} baseline_caption")
            if compares_captions and len(item.captions) < 2:
                raise ValueError(f"image {item.image_id}: baseline {self.baseline} needs two captions or more")
        return self


class CaptionSpans(Message):
    """The credit that rewards gave to stretches of one caption."""

    caption: str
    """The text that was scored, without any reasoning, tags and Markdown. The offsets count its characters."""
    by_reward: dict[str, list[tuple[int, int, float]]]
    """The spans of each reward, as `[start, end, credit]`, before the reward is weighted."""


class AnswerItem(Message):
    """The scores of one image's captions. Each list has one entry for each caption, in the request's order."""

    rewards: list[float]
    """The weighted sum of the rewards, less any filler penalty."""
    components: dict[str, list[float]]
    """The values of each reward before it is weighted, and of its parts, such as `critic.coverage`."""
    baselines: list[float] | None = None
    """The baseline of each caption, if the request names a `baseline`."""
    advantages: list[float] | None = None
    """The rewards minus their baselines. The baseline `group` also divides by the group's standard deviation."""
    span_advantages: list[list[tuple[int, int, float]]] | None = None
    """If the request's `credit` is "clause", adjacent stretches that cover each caption, as `[start, end, advantage]`.

    The offsets count the characters of the text that was sent. A token takes the advantage of the stretch that its last
    character is in, and the end token takes that of the last stretch, which may be empty.
    """
    token_advantages: list[list[float]] | None = None
    """If the request's `credit` is "word", the weight of each token's log-probability in the objective.

    It is only one of the objective's two terms. Training on it without `candidate_advantages` is wrong.
    """
    candidate_advantages: list[list[list[float]]] | None = None
    """If the request's `credit` is "word", the weight of each candidate's probability in the objective."""
    extracted: list[str | None] | None = None
    """The extracted captions, with null where the reasoning never closed. It is given only if anything was removed."""
    filler: list[float] | None = None
    """The filler penalty that was subtracted from each reward. It is given only if a caption has filler."""
    too_long: list[bool] | None = None
    """Whether each caption was scored as empty for having too many sentences.

    It is given only if some caption had too many.
    """
    spans: list[CaptionSpans] | None = None
    """The credit for stretches of each caption, if any of the rewards gives such credit."""
    explanations: list[Explanation] | None = None
    """What is wrong with each caption, if the request sets `explain`."""


class ScoreAnswer(Message):
    """The answer to a scoring request."""

    items: list[AnswerItem]
    """The scores of each item, in the request's order."""
    reference_set: str | None = None
    """The name of the reference set that was used, if there was one."""
    rewards: dict[str, float] | None = None
    """The weights that the service chose, if the request named none."""
    scorer_version: int
    """The version of the scoring code. It rises whenever the same request would get another answer."""
    encoder: str | None = None
    """A fingerprint of the models and any user code behind these rewards, if the rewards use either."""


class RewardBackend(Protocol):
    """The learner's only interface to the rewards. An answer is a pure function of its request."""

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        """Starts scoring, and returns a future that gives the answer or raises `RewardError`."""


def build_message(message_type: type[Body], /, **fields: Any) -> Body:
    """Builds a message from its fields. Raises `RequestError` if they are invalid."""
    try:
        return message_type.model_validate(fields)
    except ValidationError as error:
        raise to_request_error(error) from None


def to_request_error(error: ValidationError) -> RequestError:
    """Returns a short error that names the first wrong field. pydantic's own message would echo the whole body."""
    error_count = error.error_count()
    if error_count > _MAX_ERRORS_LISTED:
        return RequestError(f"The request has {error_count:,} wrong fields.")

    first_error = error.errors(include_url=False, include_input=False, include_context=False)[0]
    field = _format_field_path(first_error["loc"]) or "The request"
    if first_error["type"] == "extra_forbidden":
        cause = "There is no such field"
    else:
        cause = first_error["msg"].removeprefix("Value error, ")
    others = f" (and {error_count - 1:,} more)" if error_count > 1 else ""
    return RequestError(f"{field}: {cause:.300}{others}.")


def _format_field_path(location: tuple[int | str, ...]) -> str:
    """Formats pydantic's location of an error as a path, such as `items[2].captions`."""
    path = ""
    for part in location:
        if isinstance(part, int):
            path += f"[{part}]"
        else:
            path += f".{part:.80}"
    return path.removeprefix(".")
