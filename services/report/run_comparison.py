"""Tests one finished run against another, on the held-out photos that they share. It reads only the runs' folders."""

from dataclasses import dataclass
from typing import Any

from capcritic.common.dataset import MIN_SCORED_IMAGES
from capcritic.common.errors import DataError
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.evaluation.bootstrap import Comparison, bootstrap_scores, paired_bootstrap_test
from capcritic.reward_server.evaluation.metrics import MetricMeasurement, mean_measurement
from capcritic.reward_server.rewards.registry import BUILT_IN, canonical_name, find_rewards, get_built_in_reward
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.report.findings import REWARD_BY_METRIC_TITLE, HeldOutPhoto, read_captions
from capcritic.services.report.history import RunHistory
from capcritic.services.report.other_rewards import measure_models

_Measurements = dict[str, tuple[MetricMeasurement, MetricMeasurement]]
"""Both runs' measurements, by the metric's title."""


@dataclass(frozen=True)
class _Side:
    """One run's part in the comparison of a split. Its lists are in the order of the shared photos."""

    run: RunHistory
    photos: list[HeldOutPhoto]
    captions: list[str]

    @classmethod
    def select(cls, run: RunHistory, split: str, digests: list[str]) -> "_Side":
        photos = _held_out_photos(run, split)
        captions = read_captions(run.path, split, run.best_model, len(photos))
        row_by_digest = {photo.digest: row for row, photo in enumerate(photos)}
        rows = [row_by_digest[digest] for digest in digests]
        return cls(run, [photos[row] for row in rows], [captions[row] for row in rows])

    def stored_scores(self, title: str) -> MetricMeasurement:
        return mean_measurement([photo.scores[title][self.run.best_model] for photo in self.photos])


def compare_runs(a: RunHistory, b: RunHistory, resamples: int, seed: int) -> dict[str, Comparison]:
    """Returns a paired test of the runs' best models for each split. Raises `DataError` if nothing can be compared."""
    for run in (a, b):
        if not run.record.results:
            raise DataError(f"The run {run.name} has not finished.")
        if not _held_out_photos(run, "val"):
            raise DataError(
                f"The run {run.name} does not list its held-out photos. Delete any findings.json of that run, and "
                "repeat its train command. Nothing will be trained again."
            )

    comparisons = {}
    has_shared_photos = False
    for split in ("val", "test"):
        digests_of_b = {photo.digest for photo in _held_out_photos(b, split)}
        shared = list(
            dict.fromkeys(photo.digest for photo in _held_out_photos(a, split) if photo.digest in digests_of_b)
        )
        if len(shared) < MIN_SCORED_IMAGES:
            continue
        has_shared_photos = True
        sides = _Side.select(a, split, shared), _Side.select(b, split, shared)
        measurements = _measure_against_references(*sides) | _comparable_stored_scores(*sides)
        if measurements:
            signature = f"split:{split}|photos:{len(shared)}|resamples:{resamples}|seed:{seed}"
            comparisons[split] = _test(measurements, resamples, seed, signature)

    if not comparisons:
        shared_thing = "reward with the same settings" if has_shared_photos else "validation or test photos"
        raise DataError(f"The runs {a.name} and {b.name} share no {shared_thing}.")
    return comparisons


def _held_out_photos(run: RunHistory, split: str) -> list[HeldOutPhoto]:
    if run.findings is None or split not in run.findings.splits:
        return []
    return run.findings.splits[split].photos


def _measure_against_references(a: _Side, b: _Side) -> _Measurements:
    """Scores both runs' captions anew, since CIDEr depends on the photos. The references are A's, or else B's."""
    side = next((side for side in (a, b) if side.photos[0].references), None)
    if side is None:
        return {}
    references = {photo.digest: photo.references for photo in side.photos}
    data = CaptionSet.from_references(references, side.run.recipe.model.tokenizer)
    rewards = find_rewards(REWARD_BY_METRIC_TITLE.values(), {})
    by_reward = measure_models({"a": a.captions, "b": b.captions}, data, rewards, NO_MODELS)
    return {title: (by_reward[name]["a"], by_reward[name]["b"]) for title, name in REWARD_BY_METRIC_TITLE.items()}


def _comparable_stored_scores(a: _Side, b: _Side) -> _Measurements:
    """Returns the rewards that both runs stored, and that both computed from the same settings and inputs."""
    measurements = {}
    for title in a.photos[0].scores:
        if title in b.photos[0].scores and canonical_name(title) in BUILT_IN:
            inputs = _inputs_of_reward(a, title)
            if inputs is not None and inputs == _inputs_of_reward(b, title):
                measurements[title] = a.stored_scores(title), b.stored_scores(title)
    return measurements


def _inputs_of_reward(side: _Side, title: str) -> list[Any] | None:
    """Returns what a reward's scores depend on besides the captions, or None if the run has not stored it all."""
    recipe = side.run.recipe
    name = canonical_name(title)
    reward = get_built_in_reward(name, role="metric", table=recipe.reward_tables.get(name))
    if not {"photo", "references"}.issuperset(reward.needs):
        return None
    if "photo" in reward.needs and "references" not in reward.needs:
        return [reward.settings]

    is_reported = name in map(canonical_name, recipe.report.rewards)
    options = {} if is_reported else recipe.rl.reward_options
    return [reward.settings, options, recipe.model.tokenizer, [photo.references for photo in side.photos]]


def _test(measurements: _Measurements, resamples: int, seed: int, signature: str) -> Comparison:
    differences = {}
    for title, (of_a, of_b) in measurements.items():
        resampled_a, resampled_b = bootstrap_scores([of_a, of_b], resamples, seed)
        differences[title] = paired_bootstrap_test(of_a, of_b, resampled_b - resampled_a)
    return Comparison(differences, signature, images=len(of_a.statistics), read="", warnings=[])
