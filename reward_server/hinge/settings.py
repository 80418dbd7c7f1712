"""The hinge reward's settings. docs/recipes.md says what each one does."""

from typing import Literal

from pydantic import Field

from capcritic.common.settings import Settings
from capcritic.embedder.sentences import SentenceSettings

HINGE = "hinge"


class RankingSettings(Settings):
    """All but the encoder. A reference set has these, and a server the encoder."""

    variant: Literal["text", "similarity"] = "text"
    margin: float = Field(default=0.2, ge=0, le=2)
    unpaired: Literal["mean", "hardest"] = "mean"
    bank: int = Field(default=128, ge=1, le=65_536)
    sample: int = Field(default=2000, ge=2, le=1_000_000)
    seed: int = Field(default=0, ge=0)

    @property
    def uses_images(self) -> bool:
        return self.variant == "similarity"


class HingeSettings(RankingSettings, SentenceSettings):
    @property
    def ranking(self) -> RankingSettings:
        return RankingSettings(**self.model_dump(include=set(RankingSettings.model_fields)))
