"""The reward protocol: one request and one answer, whichever back end carries them."""

import base64
from concurrent.futures import Future
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from capcritic.common.completions.setting import Extract, extract_setting
from capcritic.common.errors import DataError, RequestError, SettingError
from capcritic.common.explanations import Explanation
from capcritic.common.message_base import Message
from capcritic.common.photos import Photo
from capcritic.common.readers.cells import references_in
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS, MAX_CAPTIONS_PER_IMAGE, MAX_LINE_CHARACTERS

SET_NAME = r"^[0-9a-f]{32}$"
_MOST_ERRORS_READ = 200_000
Body = TypeVar("Body", bound=BaseModel)
Baseline = Literal["greedy", "sample", "leave-one-out", "group"]

# These subtract the reward of one further caption; the others compare an image's captions with each other.
CAPTION_BASELINES: tuple[Baseline, ...] = ("greedy", "sample")


def _checked_extract(given: Extract) -> Extract:
    try:
        return extract_setting(given)
    except SettingError as error:
        raise ValueError(str(error).removesuffix(".")) from None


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


def _as_photo(value: Any) -> Photo:
    """Text is always base64, so that no request can name a file."""
    try:
        file = base64.b64decode(value, validate=True) if isinstance(value, str) else value
    except ValueError:
        file = None
    if not (file and isinstance(file, bytes | Photo)):
        raise ValueError("it must be a photo's file in base64, and not a path or a URL")
    return Photo.of(file) if isinstance(file, bytes) else file


ExtractField = Annotated[Extract, pydantic.AfterValidator(_checked_extract)]
Name = Annotated[str, Field(max_length=100)]
SetName = Annotated[str, Field(pattern=SET_NAME)]
_Reference = Annotated[str, Field(max_length=MAX_CAPTION_CHARACTERS)]
_AsWritten = Annotated[list[_Reference | None], Field(min_length=1)] | str
References = Annotated[
    list[_Reference],
    Field(min_length=1, max_length=MAX_CAPTIONS_PER_IMAGE, fail_fast=True),
    BeforeValidator(_as_references, json_schema_input_type=_AsWritten),
]
_ImageId = Annotated[str, BeforeValidator(lambda n: str(n) if type(n) is int else n, json_schema_input_type=str | int)]
EncodedPhoto = Annotated[
    Photo,
    pydantic.PlainValidator(_as_photo, json_schema_input_type=str),
    pydantic.PlainSerializer(lambda photo: base64.b64encode(photo.read()).decode()),
]


class ScoreItem(Message):
    """The captions to score for one image."""

    image_id: _ImageId = ""
    """May be left out if the item brings what its rewards need."""
    captions: list[str] = Field(min_length=1, fail_fast=True)
    ended: Annotated[list[bool], Field(fail_fast=True)] | None = None
    """False for a caption that was cut off at the length limit. Left out: all of them ended."""
    baseline_caption: str | None = None
    """For the baselines `greedy` and `sample`."""
    baseline_ended: bool = True
    references: References | None = None
    """Scored against in place of the image's own. The set still gives the document frequencies."""
    image: EncodedPhoto | None = None
    """The photo's file in base64, for the rewards that look at it."""
    prompts: Annotated[list[str], Field(fail_fast=True)] | None = None
    """The prompt that each caption answers, for the rewards that ask for it."""
    columns: dict[Name, list[Any]] | None = None
    """Further columns of the data, for the rewards that ask for them. Each has a value for each caption."""

    @model_validator(mode="after")
    def _one_entry_per_caption(self) -> Self:
        if self.ended is not None and len(self.ended) != len(self.captions):
            raise ValueError(f"'ended' has {len(self.ended)} flags for {len(self.captions)} captions")
        if self.prompts is not None and len(self.prompts) != len(self.captions):
            raise ValueError(f"'prompts' has {len(self.prompts)} prompts for {len(self.captions)} captions")
        for name, values in (self.columns or {}).items():
            if len(values) != len(self.captions):
                raise ValueError(f"the column {name!r} has {len(values)} values for {len(self.captions)} captions")
        return self


class ScoreRequest(Message):
    model_config = ConfigDict(extra="allow")  # Any other field is an option that some reward declares.

    items: list[ScoreItem]
    reference_set: SetName | None = None
    """Left out: the set that the server was started with."""
    rewards: dict[str, float] = Field(default={"cider": 1.0}, min_length=1)
    """Weights by reward name. A service takes `critic` in place of this default where the references are long."""
    baseline: Baseline | None = None
    end_token: bool = False
    """Score the end of each caption as one more word. Training does; evaluation never does."""
    extract: ExtractField = True
    """Cut the prompt, reasoning, wrappers and markers. False keeps them; a pattern's first group is the caption."""
    filler_penalty: bool = True
    """Lower the reward for what no reward would see: runs of symbols, emoji or tags, and words outside the answer."""
    explain: bool = False
    """Also say what each caption lacks, by the first of the rewards that can tell."""
    check_language: bool = True
    """Refuse the items' own references if the rewards' models cannot read them. A trainer needs it only at first."""
    scorer_version: int | None = None
    """A server with another version refuses the request."""
    encoder: Name | None = None
    """A fingerprint from an earlier answer. A server with other models or code for these rewards refuses."""

    @model_validator(mode="after")
    def _items_suit_the_baseline(self) -> Self:
        takes_caption = self.baseline in CAPTION_BASELINES
        for item in self.items:
            if takes_caption != (item.baseline_caption is not None):
                verb = "needs a" if takes_caption else "takes no"
                raise ValueError(f"image {item.image_id}: baseline {self.baseline} {verb} baseline_caption")
            if self.baseline and not takes_caption and len(item.captions) < 2:
                raise ValueError(f"image {item.image_id}: baseline {self.baseline} needs two captions or more")
        return self


class CaptionSpans(Message):
    """The credit that rewards gave to stretches of one caption."""

    caption: str
    """The text that was scored, without any reasoning, tags and Markdown. The offsets count its characters."""
    by_reward: dict[str, list[tuple[int, int, float]]]
    """Each reward's spans, as `[start, end, credit]`, before the reward is weighted."""


class AnswerItem(Message):
    """One number per caption in each list, in the request's order."""

    rewards: list[float]
    components: dict[str, list[float]]
    """Each reward before it is weighted, and its parts, such as `critic.coverage`."""
    baselines: list[float] | None = None
    advantages: list[float] | None = None
    extracted: list[str | None] | None = None
    """If anything was cut: the captions that were scored, with null where reasoning never closed."""
    filler: list[float] | None = None
    """If any caption has filler: what was taken off each reward for it."""
    too_long: list[bool] | None = None
    """If any caption has more sentences than the rewards' models read: which were scored as empty for it."""
    spans: list[CaptionSpans] | None = None
    """The credit for stretches of each caption, if any of the rewards gives it."""
    explanations: list[Explanation] | None = None


class ScoreAnswer(Message):
    items: list[AnswerItem]
    reference_set: str | None = None
    rewards: dict[str, float] | None = None
    """The weights that the service chose, if the request named none."""
    scorer_version: int
    encoder: str | None = None


class RewardBackend(Protocol):
    """All that the learner knows of rewards. An answer is a pure function of its request."""

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        """Start scoring. The future gives the answer or raises `RewardError`."""


def checked(kind: type[Body], /, **fields: Any) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise explained(error) from None


def explained(error: ValidationError) -> RequestError:
    """One short error that names the field. pydantic's own would echo a wrong body whole."""
    count = error.error_count()
    if count > _MOST_ERRORS_READ:
        return RequestError(f"The request has {count:,} wrong fields.")
    first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in first["loc"]).removeprefix(".")
    cause = "There is no such field" if first["type"] == "extra_forbidden" else first["msg"]
    more = f" (and {count - 1:,} more)" if count > 1 else ""
    return RequestError(f"{field or 'The request'}: {cause.removeprefix('Value error, '):.300}{more}.")
