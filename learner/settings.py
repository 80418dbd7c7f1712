"""The learner's sections of a recipe. docs/recipes.md says what each setting does."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from capcritic.common.errors import suggest
from capcritic.common.messages import CAPTION_BASELINES, Baseline, Credit
from capcritic.common.settings import Settings
from capcritic.common.tokenizer import TOKENIZERS, TRAINING_TOKENIZER
from capcritic.common.user_source import is_import_name
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.captioner import Captioner, Source
from capcritic.learner.policies.vocabulary import Vocabulary

MAX_BEAM = 100
MAX_LENGTH = 2000
MAX_LORA_RANK = 1024
CIDER_ONLY_WEIGHTS = {"cider": 1.0}
"""The weights of the validation scores when the best model is chosen by CIDEr alone."""

LayerSize = Annotated[int, Field(ge=1, le=16_384)]
BatchSize = Annotated[int, Field(ge=1, le=65_536)]

_SOURCES_BY_STREAMS: dict[str, tuple[Source, ...]] = {
    "global": ("image",),
    "objects": ("objects",),
    "both": ("image", "objects"),
}


class ModelSettings(Settings):
    """The `model` section: which captioner is trained, and its sizes."""

    pretrained: str | None = Field(default=None, min_length=1)
    prompt: str = Field(default="", max_length=2000)
    lora_rank: int = Field(default=0, ge=0, le=MAX_LORA_RANK)
    image_options: dict[str, JsonValue] = Field(default_factory=dict)
    # A chat model gets other defaults for the next two. These are the values of the stored runs that lack them.
    image_tokens: int = Field(default=0, ge=0, le=100_000)
    generation_prompt: bool = False
    kind: str = "attentive"
    """The name of a built-in captioner, or a user's own class as `module:Class`."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """The values of the `Settings` of a user's own class. They are validated only once that class is imported."""
    streams: Literal["global", "objects", "both"] = "global"
    hidden_size: LayerSize = 384
    embedding_size: LayerSize = 192
    dropout: float = Field(default=0.2, ge=0, lt=1)
    tokenizer: str = TRAINING_TOKENIZER
    min_word_count: PositiveInt = 5
    standardize: bool = True

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        if kind not in CAPTIONERS and not is_import_name(kind):
            raise ValueError(
                f"there is no captioner '{kind}'. {suggest(kind, CAPTIONERS)} Name a class of your own as module:Class."
            )
        return kind

    @field_validator("tokenizer")
    @classmethod
    def _check_tokenizer(cls, name: str) -> str:
        if name.lower() not in TOKENIZERS:
            raise ValueError(f"there is no tokenizer '{name}'. {suggest(name, TOKENIZERS)}")
        return name.lower()

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.prompt or self.has_chat_settings) and not self.pretrained:
            raise ValueError("only a pretrained model takes a prompt, a lora_rank, image_tokens or image_options")
        if self.is_user_captioner and self.pretrained:
            raise ValueError(f"the model is either the pretrained {self.pretrained} or your own {self.kind}, not both")
        if self.settings and not self.is_user_captioner:
            raise ValueError("only a captioner of your own, named as module:Class, takes model.settings")
        if self.streams != "global" and self.pretrained:
            raise ValueError("a pretrained model has no object stream")
        if self.streams != "global" and self.kind != "conv":
            raise ValueError(f"streams = '{self.streams}' needs kind = 'conv'; '{self.kind}' has no object stream")
        return self

    @model_serializer(mode="wrap")
    def _leave_out_empty_settings(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Keeps the key `settings` out of the stored recipes of the models that have none."""
        values: dict[str, Any] = serialize(self)
        if not self.settings:
            values.pop("settings", None)
        return values

    @property
    def has_chat_settings(self) -> bool:
        """Whether any setting is in use that only a chat model has."""
        return bool(self.lora_rank or self.image_options or self.image_tokens or self.generation_prompt)

    @property
    def is_user_captioner(self) -> bool:
        """Whether `kind` names a user's own class."""
        return self.kind not in CAPTIONERS

    @property
    def sources(self) -> tuple[Source, ...]:
        """The source of the features of each of the model's streams."""
        return _SOURCES_BY_STREAMS[self.streams]

    def build(self, vocabulary: Vocabulary, sizes: Mapping[Source, int]) -> Captioner:
        """Builds an untrained built-in captioner. `sizes` has the length of the feature vectors of each source."""
        return CAPTIONERS[self.kind](
            vocabulary,
            sizes,
            hidden_size=self.hidden_size,
            embedding_size=self.embedding_size,
            dropout=self.dropout,
        )


class DecodingSettings(Settings):
    """The `decoding` section: how captions are searched for, and their length limit, which RL uses too."""

    beam: int = Field(default=3, ge=1, le=MAX_BEAM)
    max_length: int = Field(default=20, ge=1, le=MAX_LENGTH)
    min_length: int = Field(default=1, ge=1, le=MAX_LENGTH)
    no_repeat: int = Field(default=0, ge=0, le=100)
    never_last: list[str] = Field(default_factory=list)
    unseen_cost: float = Field(default=0, ge=0, le=100)


class CheckpointSettings(Settings):
    """The `checkpoint` section: how often checkpoints are written, and how many are kept."""

    every_seconds: float = Field(default=60, ge=0)
    keep: PositiveInt = 2


class StageSettings(Settings):
    """The settings that the `xe` and `rl` sections have in common."""

    batch_size: BatchSize
    lr: PositiveFloat
    optimizer: Literal["adam", "rmsprop"] = "adam"
    schedule: Literal["constant", "cosine"] = "cosine"
    lr_drops: list[tuple[PositiveInt, PositiveFloat]] = Field(default_factory=list)
    clip_norm: PositiveFloat = 5.0
    validate_every: PositiveInt | None = None
    patience: PositiveInt | None = None
    log_every: PositiveInt = 10
    micro_batches: PositiveInt = 1

    @model_validator(mode="after")
    def _check_micro_batches(self) -> Self:
        if self.micro_batches > self.batch_size:
            raise ValueError("micro_batches cannot exceed batch_size")
        return self

    def lr_factor(self, steps_done: int, total_steps: int) -> float:
        """Returns the multiplier of the learning rate: that of the latest of `lr_drops`, times the schedule's."""
        factor = 1.0
        for drop_step, drop_factor in sorted(self.lr_drops):
            if drop_step <= steps_done:
                factor = drop_factor
        if self.schedule == "cosine":
            factor *= (1 + math.cos(math.pi * steps_done / total_steps)) / 2
        return factor


class XeSettings(StageSettings):
    """The `xe` section: the cross-entropy stage."""

    epochs: float = Field(default=8, ge=0)
    batch_size: BatchSize = 128
    lr: PositiveFloat = 2e-3
    finetune_encoder: bool = False
    encoder_lr: PositiveFloat = 1e-5


class RlSettings(StageSettings):
    """The `rl` section: the reinforcement learning stage."""

    steps: int = Field(default=5000, ge=0)
    batch_size: BatchSize = 32
    lr: PositiveFloat = 1.5e-4
    validate_every: PositiveInt | None = 500
    samples: int = Field(default=5, ge=1, le=1000)
    temperature: float = Field(default=0.5, ge=0.05, le=10)
    baseline: Baseline = "leave-one-out"
    credit: Credit | None = None
    gamma: float = Field(default=1.0, ge=0, le=1)
    discount_from: Literal["end", "limit"] = "end"
    rewards: dict[str, float] = Field(default={"cider": 1.0}, min_length=1)
    balance: bool = False
    best_by: Literal["reward", "cider"] = "reward"
    end_token: bool = True
    xe_weight: float = Field(default=0.0, ge=0)
    rl_weight: float = Field(default=1.0, ge=0)
    kl_weight: float | None = Field(default=None, ge=0)

    @property
    def reward_options(self) -> dict[str, Any]:
        """The options that rewards declare, which a recipe adds to this section, and every score request carries."""
        return {key: value for key, value in self if key not in RlSettings.model_fields and value is not None}

    @property
    def trained_rewards(self) -> dict[str, float]:
        """The weights of the rewards that contribute to the gradient."""
        if not self.rl_weight:
            return {}
        return {name: weight for name, weight in self.rewards.items() if weight}

    @property
    def selection_weights(self) -> dict[str, float]:
        """The weights of the validation scores that choose the best model."""
        if self.best_by == "reward" and self.trained_rewards:
            return self.trained_rewards
        return CIDER_ONLY_WEIGHTS

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.baseline not in CAPTION_BASELINES and self.samples < 2:
            raise ValueError(f"baseline '{self.baseline}' compares an image's samples, so samples must be 2 or more")
        if self.credit in ("word", "clause") and self.gamma != 1:
            raise ValueError(f"gamma discounts a caption's one advantage, so it must be 1 with credit '{self.credit}'")
        if self.credit == "word" and self.baseline != "leave-one-out":
            raise ValueError("credit 'word' needs the baseline 'leave-one-out'")
        if not self.xe_weight and not self.rl_weight:
            raise ValueError("xe_weight and rl_weight are both 0, so there is nothing to learn from")
        return self
