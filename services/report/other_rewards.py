"""Scores a run's models with the rewards in `report.rewards`, whether or not the run trained on them."""

from functools import cached_property

from capcritic.embedder.serving.models import Models, ServerPlan
from capcritic.embedder.serving.server import ModelServer, with_fingerprints
from capcritic.reward_server.evaluation.metrics import MetricMeasurement, make_metric_batch, measure
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import canonical_name, find_rewards
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.recipes import Recipe


class OtherRewards:
    """The rewards that a recipe lists under `report.rewards`, with their frozen models."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        """Checks the rewards' settings, so that a wrong model fails before training.

        The frozen models are loaded only when they are first used, and take no memory until then.
        """
        names = [canonical_name(name) for name in recipe.report.rewards]
        tables = {name: table for name, table in recipe.reward_tables.items() if name in names}
        self.rewards = find_rewards(names, tables)
        for reward in self.rewards.values():
            calls.require_installed(reward)
        self._plan = with_fingerprints(ServerPlan(list(self.rewards.values()), device))

    @cached_property
    def _server(self) -> ModelServer:
        return ModelServer(self._plan)

    def measure(
        self, captions_by_model: dict[str, list[str]], data: CaptionSet
    ) -> dict[str, dict[str, MetricMeasurement]]:
        """Returns the measurements by reward and then by model.

        If `data` has no references, the rewards that need references are skipped.
        """
        usable_rewards = {}
        for name, reward in self.rewards.items():
            if data.references or "references" not in reward.needs:
                usable_rewards[name] = reward
        return measure_models(captions_by_model, data, usable_rewards, self._server)


def measure_models(
    captions_by_model: dict[str, list[str]], data: CaptionSet, rewards: dict[str, Reward], frozen_models: Models
) -> dict[str, dict[str, MetricMeasurement]]:
    """Measures each model's captions for the images of `data`. The result is keyed by reward, and then by model."""
    prepared = prepare_set(data, rewards, frozen_models)
    measured: dict[str, dict[str, MetricMeasurement]] = {name: {} for name in rewards}
    for model, captions in captions_by_model.items():
        measurements = measure(make_metric_batch(captions, data, frozen_models), prepared.rewards)
        for name in rewards:
            measured[name][model] = measurements[name]
    return measured
