"""The rewards of `report.rewards`, which judge a run's models whether or not it trained on them."""

from functools import cached_property

from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer, with_fingerprints
from capcritic.reward_server.evaluation.metrics import Measured, batch_of, measure
from capcritic.reward_server.rewards.registry import canonical, find_rewards
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.recipes import Recipe


class OtherRewards:
    def __init__(self, recipe: Recipe, device: str) -> None:
        """A wrong model fails here, before training, but it takes no memory until it is asked."""
        names, tables = [*map(canonical, recipe.report.rewards)], recipe.reward_tables
        self.rewards = find_rewards(names, {name: tables[name] for name in tables.keys() & names})
        self._plan = with_fingerprints(ServerPlan([*self.rewards.values()], device))

    @cached_property
    def _server(self) -> ModelServer:
        return ModelServer(self._plan)

    def measured(self, captions: dict[str, list[str]], data: CaptionSet) -> dict[str, dict[str, Measured]]:
        """By reward, and then as `captions` are, by model."""
        usable = {
            name: each for name, each in self.rewards.items() if data.references or "references" not in each.needs
        }
        ready = prepare_set(data, usable, self._server)
        by_model = {
            model: measure(batch_of(texts, data, self._server), ready.rewards) for model, texts in captions.items()
        }
        return {name: {model: each[name] for model, each in by_model.items()} for name in usable}
