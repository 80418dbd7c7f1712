"""The flags of `capcritic train` that stand for settings of its recipe."""

from collections.abc import Sequence
from dataclasses import dataclass

from capcritic.common.errors import SettingError
from capcritic.services.recipes import Override, Recipe, build_recipe


@dataclass(frozen=True)
class Shortcuts:
    model: str | None = None
    skip_xe: bool = False
    freeze_encoder: bool = False
    accumulate: int | None = None
    rewards: Sequence[str] = ()

    def changes(self, from_earlier: bool) -> list[Override]:
        if from_earlier and self.model is not None:
            raise SettingError("--model and --from each name the model to start from. Give one of them.")
        values: dict[tuple[str, str], object] = {("rl", "micro_batches"): self.accumulate}
        if not from_earlier:  # Which has no XE, and so no encoder to train.
            values["model", "pretrained"], values["xe", "micro_batches"] = self.model, self.accumulate
            values["xe", "epochs"] = 0 if self.skip_xe else None
            values["xe", "finetune_encoder"] = False if self.freeze_encoder else None
        return [(path, value) for path, value in values.items() if value is not None]

    def with_rewards(self, recipe: Recipe) -> Recipe:
        """They join the recipe's own. A weight of 0 keeps a reward in the log and out of the training."""
        fields = recipe.model_dump()
        fields["rl"]["rewards"] |= dict(map(_weighted, self.rewards))
        return build_recipe(fields, "--reward")


def _weighted(flag: str) -> tuple[str, float]:
    name, equals, weight = flag.partition("=")
    try:
        return name.strip().replace(".py:", ":"), float(weight) if equals else 1.0
    except ValueError:
        raise SettingError(f"--reward takes a name and any weight, as in mine:score=0.5, not '{flag}'.") from None
