"""The base of every group of settings, and those of the data."""

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Immutable, finite, and with no unknown keys, so that a typo is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataSettings(Settings):
    max_skipped: float = Field(default=0.01, ge=0, le=1)
    split_seed: int = 0
    separate_copies: bool = True
