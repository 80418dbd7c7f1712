"""All that a run can be told. It imports nothing heavy, so that a wrong option fails at once."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from capcritic.common.errors import SettingError
from capcritic.common.settings import Override, Settings
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import name_of, weights_of


def default_cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CAPCRITIC_CACHE") or caches / "capcritic")


class TrainOptions(Settings):
    """docs/python.md says what each one does."""

    data: Path | None
    out: Path
    val: Path | None = None
    test: Path | None = None
    images: Path | None = None
    features: Path | None = None
    objects: Path | None = None
    cache: Path = Field(default_factory=default_cache)

    recipe: str | Path | None = None
    settings: Any = ()
    rewards: Any = None
    more_rewards: list[str] = Field(default_factory=list)
    start: Path | None = None
    model: str | Path | None = None
    skip_xe: bool = False
    freeze_encoder: bool = False
    accumulate: int | None = Field(default=None, ge=1)

    device: str = "auto"
    backend: str = "ray"
    ray: Any = None
    """A cluster's address, or the `Cluster` that the command line has joined already."""
    learners: int | None = Field(default=None, ge=1, le=4096)
    reward_actors: int | None = Field(default=None, ge=1, le=256)
    embedding_replicas: int = Field(default=1, ge=1, le=64)
    embedding_cache_mib: int = Field(default=2048, ge=0)

    @property
    def overrides(self) -> list[Override]:
        """The settings, and the options that stand for some."""
        if self.start and self.model is not None:
            raise SettingError("--model and --from each name the model to start from. Give one of them.")
        weights = {} if self.rewards is None else weights_of(self.rewards)
        values: dict[str, object] = {
            f"{name_of(reward)}.{key}": value
            for reward in weights
            if isinstance(reward, Reward)
            for key, value in reward.settings.model_dump(mode="json").items()
        }
        flags: dict[str, object] = {"rl.micro_batches": self.accumulate}
        if self.rewards is not None:
            flags["rl.rewards"] = {name_of(reward): weight for reward, weight in weights.items()}
        if not self.start:  # A run that starts from another has no XE, and so no encoder to train.
            flags |= {"model.pretrained": self.model and str(self.model), "xe.micro_batches": self.accumulate}
            flags |= {
                "xe.epochs": 0 if self.skip_xe else None,
                "xe.finetune_encoder": False if self.freeze_encoder else None,
            }
        given = (
            _flat(self.settings)
            if isinstance(self.settings, Mapping)
            else [self.settings]
            if isinstance(self.settings, str)
            else self.settings
        )
        return [*values.items(), *given, *((key, value) for key, value in flags.items() if value is not None)]

    @property
    def added_rewards(self) -> dict[str, float]:
        """A weight of 0 keeps a reward in the log and out of the training."""
        try:
            flags = (each.partition("=") for each in self.more_rewards)
            return {name_of(name): float(weight) if equals else 1.0 for name, equals, weight in flags}
        except ValueError as error:
            raise SettingError(f"--reward takes a name and any weight, as in mine:score=0.5: {error}.") from None


def _flat(settings: Mapping[str, Any]) -> list[Override]:
    """`{"rl": {"gamma": 0.9}}` says the same as `{"rl.gamma": 0.9}`."""
    tables = {
        name for name, value in settings.items() if isinstance(value, Mapping) and "." not in name.rpartition(":")[2]
    }
    inner = [(f"{name}.{key}", value) for name in tables for key, value in settings[name].items()]
    return [*inner, *((key, value) for key, value in settings.items() if key not in tables)]
