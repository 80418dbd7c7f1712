"""The inputs of `resolve` other than the recipe file. They are plain values, which the caller reads or measures."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from capcritic.common.settings import Layer, Override
from capcritic.learner.settings import MAX_LENGTH
from capcritic.services.recipes.files import read_recipe


@dataclass(frozen=True)
class Defaults:
    """The defaults that are kept in files. All the others are the field defaults of `Recipe`."""

    pretrained: Layer
    """The settings for fine-tuning a pretrained model."""
    sample: Layer
    """The settings of the small captioner that trains on the built-in sample."""

    @classmethod
    def read(cls) -> "Defaults":
        """Reads them from the built-in recipes `pretrained` and `sample`."""
        return cls(pretrained=read_recipe("pretrained"), sample=read_recipe("sample"))


@dataclass(frozen=True)
class ModelFacts:
    """What is known about the model that a run starts from."""

    earlier_recipe: Layer | None = None
    """The recipe that is stored with the `--from` model, if there is one."""
    is_chat: bool = False
    """Whether the pretrained model is a chat model, which writes a caption in answer to a prompt."""
    model_type: str = ""
    """The `model_type` in a pretrained model's configuration."""
    max_caption_tokens: float = MAX_LENGTH
    """The length of the longest caption that the model has room for."""
    sampled_length_limit: int | None = None
    """The length limit that captions sampled from the model need. It is measured only for a model that skips XE."""
    captioner_settings: Layer = field(default_factory=dict)
    """The values that a user's own captioner class gives its settings, with its defaults filled in."""


@dataclass(frozen=True)
class CaptionFacts:
    """What is known about the data once its captions are read."""

    has_captions: bool = True
    """Whether the data has any captions. It is false for a folder of photos alone."""
    is_english: bool | None = None
    """Whether the training captions seem to be English, or None if there are none."""
    are_long: bool = False
    """Whether the training captions are English descriptions that are too long for CIDEr-D to be a good reward."""
    tokenizer: str | None = None
    """A tokenizer that can split the captions into words, if one was looked for."""


@dataclass(frozen=True)
class TrainingFacts:
    """What is known about the training split once the photos are checked and split."""

    caption_count: int
    photo_count: int
    """The number of training photos that have captions."""
    uncaptioned_photo_count: int
    validation_photo_count: int
    words: Sequence[Sequence[str]]
    """The words of each caption in an even sample of the training captions."""
    token_counts: Sequence[int]
    """The length of each of those captions in the model's tokens, with the end token."""
    has_image_features: bool = False
    """Whether the user gave precomputed image features, so that no image encoder runs."""
    supports_int8: bool = False
    """Whether the device that extracts image features can do so in int8."""
    learner_count: int = 1
    """The number of processes that share each batch."""


@dataclass(frozen=True)
class DataFacts:
    """What is known about the data. A part is None until it is measured, and nothing is fitted to it until then."""

    is_sample: bool = False
    """Whether the user gave no data, so that the run trains on the built-in sample."""
    captions: CaptionFacts | None = None
    training: TrainingFacts | None = None

    @property
    def is_photos_alone(self) -> bool:
        """Returns whether the data is known to have no captions."""
        return self.captions is not None and not self.captions.has_captions


@dataclass(frozen=True)
class Flags:
    """The settings that the command line or the Python call gives."""

    overrides: Sequence[Override] = ()
    """The values of `--set`, and of the flags that stand for a setting, such as `--model`."""
    added_rewards: Sequence[tuple[str, float]] = ()
    """The name and weight of each `--reward`, which adds to `rl.rewards`."""
    added_rewards_follow_data: bool = True
    """Whether the data may still change the default reward that `--reward` adds to. It is false for some old runs."""
