"""The reward protocol: one request and one answer, whichever back end carries them."""

from concurrent.futures import Future
from typing import Annotated, Literal, Protocol, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from capcritic.common.completions import Extract, extract_setting
from capcritic.common.errors import SettingError

Baseline = Literal["greedy", "sample", "leave-one-out", "group"]

# These subtract the reward of one further caption; the others compare an image's captions with each other.
CAPTION_BASELINES: tuple[Baseline, ...] = ("greedy", "sample")


def _checked_extract(given: Extract) -> Extract:
    try:
        return extract_setting(given)
    except SettingError as error:
        raise ValueError(str(error).removesuffix(".")) from None


ExtractField = Annotated[Extract, AfterValidator(_checked_extract)]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class RequestItem(Message):
    """The captions to score for one image."""

    image_id: str
    captions: list[str] = Field(min_length=1)
    ended: list[bool] | None = None
    """False for a caption that was cut off at the length limit. Left out: all of them ended."""
    baseline_caption: str | None = None
    baseline_ended: bool = True
    references: list[str] | None = None
    """Scored against in place of the image's own. The set still gives the document frequencies."""

    @model_validator(mode="after")
    def _one_flag_per_caption(self) -> Self:
        if self.ended is not None and len(self.ended) != len(self.captions):
            raise ValueError(f"'ended' has {len(self.ended)} flags for {len(self.captions)} captions")
        return self


class RewardRequest(Message):
    items: list[RequestItem]
    reference_set: str | None
    rewards: dict[str, float] = Field(default={"cider": 1.0}, min_length=1)
    """Weights by reward name."""
    baseline: Baseline | None = None
    end_token: bool = False
    """Score the end of each caption as one more word. Training does; evaluation never does."""
    bad_endings: list[str] | None = None
    """The words that `ending_penalty` looks for. Left out: English articles, prepositions and conjunctions."""
    extract: ExtractField = True
    """Cut reasoning, tags and markers from each caption. False keeps them; a pattern's first group is the caption."""
    filler_penalty: bool = True
    """Lower the reward of a caption with runs of symbols, emoji or tags, which no reward would see."""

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


class AnswerItem(Message):
    """One number per caption in each list, in the request's order."""

    rewards: list[float]
    components: dict[str, list[float]]
    """Each reward before it is weighted."""
    baselines: list[float] | None = None
    advantages: list[float] | None = None
    extracted: list[str | None] | None = None
    """If anything was cut: the captions that were scored, with null where reasoning never closed."""
    filler: list[float] | None = None
    """If any caption has filler: what was taken off each reward for it."""


class RewardAnswer(Message):
    items: list[AnswerItem]
    reference_set: str | None
    scorer_version: int


class RewardBackend(Protocol):
    """All that the learner knows of rewards. An answer is a pure function of its request."""

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        """Start scoring. The future gives the answer or raises `RewardError`."""
