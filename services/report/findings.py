"""The findings are the parts of a report that need the run's data: scores with intervals, style, and a gallery.

They are computed once and stored in the run folder, so that the report can still be written after the data has moved.
"""

import json
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from capcritic.common.caption_stats import repeated_bigram_fraction
from capcritic.common.dataset import Example, Split
from capcritic.common.errors import StorageError
from capcritic.common.files import read_record
from capcritic.common.tokenizer import tokenize
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.training.run_log import RunLog
from capcritic.reward_server.evaluation.bootstrap import bootstrap_scores, percentile_interval
from capcritic.reward_server.evaluation.metrics import MetricMeasurement, mean_measurement
from capcritic.reward_server.rewards.registry import canonical_name, find_rewards
from capcritic.services.report.exhibits import (
    GALLERY_GROUP_SIZE,
    MAX_REFERENCES_SHOWN,
    GalleryImage,
    caption_style_stats,
    thumbnail,
)
from capcritic.services.report.judge import JUDGE_REWARD, RetrievalJudge, retrieval_groups
from capcritic.services.report.other_rewards import OtherRewards, measure_models
from capcritic.services.report.sample_history import choose_steps
from capcritic.services.train.data import TrainingData
from capcritic.services.train.image_rewards import ImageRewards
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import RunFolder

FINDINGS_FILE = "findings.json"
RESAMPLES = 1000

# The titles of the report's columns. They are also keys in the stored findings.
RETRIEVAL_TITLE = "Finds its photo"
REPETITION_TITLE = "Repeated pairs"
REWARD_BY_METRIC_TITLE = {"CIDEr": "cider", "BLEU-4": "bleu_4", "ROUGE-L": "rouge_l"}
REWARD_BY_TITLE = REWARD_BY_METRIC_TITLE | {RETRIEVAL_TITLE: JUDGE_REWARD, REPETITION_TITLE: "repetition_penalty"}
"""The reward behind each column's title. A column does not judge a run fairly if the run trained on that reward."""

# The key of the references' statistics in `SplitFindings.style`, beside the models' names.
_REFERENCES = "references"
# The style statistics that can be flaws, with the words that the report uses for them.
_FLAW_TITLES = {"bad_endings": "bad endings", "repetition": "repetition"}
# A rate is a flaw if it is this far above both the previous model's rate and the references' rate.
_MAX_RATE_INCREASE = 0.05
# A rate is also a flaw if it is this far above the references' rate, whatever the previous model's rate was.
_MAX_RATE_ABOVE_REFERENCES = 0.15
_MAX_CUT_OFF_RATE = 0.1

_CaptionsByModel = dict[str, list[str]]


class Estimate(BaseModel):
    """A score with its 95% bootstrap confidence interval."""

    value: float
    low: float
    high: float


class MetricResults(BaseModel):
    """One metric's results for the models of a run, in the order that they were trained."""

    by_model: dict[str, Estimate]
    gain: Estimate | None
    """The last model's gain over the previous model, or None if there is only one model."""
    overall: Estimate | None = None
    """The last model's gain over the first model, if there are three models."""


class HeldOutPhoto(BaseModel):
    """What a comparison with another run needs of one validation or test photo."""

    digest: str
    """A digest of the photo's content, by which another run's photo is known to be the same."""
    references: list[str]
    scores: dict[str, dict[str, float]]
    """The photo's scores by reward and then by model, for the rewards that a comparison does not compute anew."""


class SplitFindings(BaseModel):
    """The findings for one split of the data."""

    images: int
    metrics: dict[str, MetricResults]
    """The metrics and rewards, by their titles."""
    shares: dict[str, MetricResults] = {}
    """The results that are fractions, by their titles: repetition, and retrieval if there was a judge."""
    among: int | None = None
    """The number of photos among which each caption had to retrieve its own photo, or None if there was no judge."""
    style: dict[str, dict[str, float]]
    """The style statistics of each model's captions.

    The key "references" has the statistics of each image's first reference.
    """
    photos: list[HeldOutPhoto] = []
    """The split's photos, in the order of the predictions. Earlier versions of the format have none."""

    @property
    def is_cut_off(self) -> bool:
        """Whether many of the last model's captions hit the length limit.

        This is a flaw even if the previous model had it too.
        """
        last_style = self._model_styles()[-1]
        return last_style.get("cut_off", 0) > _MAX_CUT_OFF_RATE

    @property
    def flaws(self) -> list[str]:
        """The titles of what is wrong with the last model's captions, whatever their scores."""
        styles = self._model_styles()
        last_style = styles[-1]
        previous_style = styles[-2] if len(styles) > 1 else last_style
        reference_style = self.style.get(_REFERENCES, {})

        flaws = []
        for name, title in _FLAW_TITLES.items():
            if name not in last_style:
                continue
            reference_rate = reference_style.get(name, 0)
            increase_limit = max(previous_style[name], reference_rate) + _MAX_RATE_INCREASE
            absolute_limit = reference_rate + _MAX_RATE_ABOVE_REFERENCES
            if last_style[name] > min(increase_limit, absolute_limit):
                flaws.append(title)
        if self.is_cut_off:
            flaws.append("being cut off at decoding.max_length")
        return flaws

    def _model_styles(self) -> list[dict[str, float]]:
        return [style for author, style in self.style.items() if author != _REFERENCES]


class Findings(BaseModel):
    """The content of a run's findings.json."""

    format_version: int = 3
    splits: dict[str, SplitFindings]
    gallery: dict[str, list[GalleryImage]]
    """Example images by heading. They are from the validation split, so that nobody looks at test data."""
    sample_photos: dict[str, str | None] = {}
    """A thumbnail in base64 for each training image whose samples the report shows, by its id."""


def compute_findings(
    run: RunFolder, data: TrainingData, judge: RetrievalJudge | None, other_rewards: OtherRewards
) -> Findings:
    """Computes the findings of a finished run, from its stored predictions for each split but the training split."""
    assert run.recipe and run.record.results
    tokenizer = run.recipe.model.tokenizer
    stored_rewards = ImageRewards.read(run.path)
    findings = Findings(splits={}, gallery={}, sample_photos=_thumbnails_of_samples(run, data))

    for split, photos in data.photos.items():
        if split == "train":
            continue
        examples = [photo.example for photo in photos]
        captions = {model: read_captions(run.path, split, model, len(examples)) for model in run.record.results}

        measured = _measure_split(run, data, split, captions, other_rewards)
        _add_stored_rewards(measured, stored_rewards, split, list(captions))

        shares = {}
        if judge:
            split_photos = data.caption_set(split, run.recipe.model, whole=True).photos
            hits = {}
            for model, texts in captions.items():
                label = f"{model}'s {split} captions"
                hits[model] = mean_measurement(judge.retrieval_hits(texts, split_photos, label))
            shares[RETRIEVAL_TITLE] = _bootstrap_models(hits)
        repetition = {model: measure_repetition(texts, tokenizer) for model, texts in captions.items()}
        shares[REPETITION_TITLE] = _bootstrap_models(repetition)

        style = _style_by_model(run, split, captions)
        if data.is_captioned(split):
            style[_REFERENCES] = caption_style_stats([example.captions[0] for example in examples], tokenizer)

        findings.splits[split] = SplitFindings(
            images=len(examples),
            metrics={title: _bootstrap_models(by_model) for title, by_model in measured.items()},
            shares=shares,
            among=len(retrieval_groups(len(examples))[0]) if judge else None,
            style=style,
            photos=_held_out_photos(photos, measured),
        )
        if split == "val":
            cider = {model: measurement.image_scores() for model, measurement in measured.get("CIDEr", {}).items()}
            findings.gallery = _build_gallery(examples, captions, cider)
    return findings


def read_findings(run: RunFolder) -> Findings | None:
    """Returns the findings that are stored in the run folder, or None if there are none."""
    path = run.path / FINDINGS_FILE
    if not path.exists():
        return None

    findings = read_record(Findings, path)
    for split, split_findings in findings.splits.items():
        _add_missing_repetition(run, split, split_findings)
    return findings


def measure_repetition(captions: Sequence[str], tokenizer: str) -> MetricMeasurement:
    """Measures the fraction of each caption's bigrams that are repeats."""
    return mean_measurement([repeated_bigram_fraction(tokenize(caption, tokenizer)) for caption in captions])


def _add_missing_repetition(run: RunFolder, split: str, findings: SplitFindings) -> None:
    """Recomputes style statistics of format version 1, which lack repetition, if the run's predictions are readable."""
    assert run.recipe
    models = [author for author, style in findings.style.items() if author != _REFERENCES and "repetition" not in style]
    with suppress(StorageError):
        # All the captions are read before any statistic is replaced, so that either every model has the statistic or
        # none has.
        captions = {model: read_captions(run.path, split, model, findings.images) for model in models}
        for model, texts in captions.items():
            findings.style[model] = caption_style_stats(texts, run.recipe.model.tokenizer)


def read_captions(run_path: Path, split: str, model: str, expected_count: int) -> list[str]:
    path = predictions_path(run_path, split, model)
    try:
        captions = [row["caption"] for row in json.loads(path.read_bytes())]
        if len(captions) != expected_count:
            raise ValueError(f"it has {len(captions):,} captions for {expected_count:,} images")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is missing, or is not as the run wrote it ({error}).") from error
    return captions


def _measure_split(
    run: RunFolder, data: TrainingData, split: Split, captions: _CaptionsByModel, other_rewards: OtherRewards
) -> dict[str, dict[str, MetricMeasurement]]:
    """Measures the standard metrics and the rewards in `report.rewards`. The result is by title, and then by model."""
    assert run.recipe
    standard_names = REWARD_BY_METRIC_TITLE.values()
    measured = {}

    if data.is_captioned(split):
        references = data.caption_set(split, run.recipe.model)
        by_reward = measure_models(captions, references, find_rewards(standard_names, {}), NO_MODELS)
        for title, name in REWARD_BY_METRIC_TITLE.items():
            measured[title] = by_reward[name]

    if other_rewards.rewards:
        whole_set = data.caption_set(split, run.recipe.model, whole=True)
        for name, by_model in other_rewards.measure(captions, whole_set).items():
            if name not in standard_names:
                measured[name] = by_model
    return measured


def _add_stored_rewards(
    measured: dict[str, dict[str, MetricMeasurement]], stored_rewards: ImageRewards, split: str, models: Sequence[str]
) -> None:
    """Adds the rewards that the run trained on, from the scores that it stored, unless they are already measured."""
    for name, scores_by_model in stored_rewards.splits.get(split, {}).items():
        listed_name = canonical_name(name)
        if listed_name not in measured and listed_name not in REWARD_BY_METRIC_TITLE.values():
            measured[name] = {model: mean_measurement(scores_by_model[model]) for model in models}


def _held_out_photos(
    photos: Sequence[CaptionedPhoto], measured: dict[str, dict[str, MetricMeasurement]]
) -> list[HeldOutPhoto]:
    held_out = [
        HeldOutPhoto(digest=photo.digest.hex(), references=list(photo.example.captions), scores={}) for photo in photos
    ]
    for title, by_model in measured.items():
        if title in REWARD_BY_METRIC_TITLE:
            continue
        for model, measurement in by_model.items():
            for photo, score in zip(held_out, measurement.image_scores(), strict=True):
                photo.scores.setdefault(title, {})[model] = score
    return held_out


def _thumbnails_of_samples(run: RunFolder, data: TrainingData) -> dict[str, str | None]:
    shown_ids = {samples[0].image_id for samples in choose_steps(RunLog(run.path).samples_by_step()).values()}
    examples = [photo.example for photo in data.photos["train"]]
    return {
        str(example.image_id): thumbnail(example.path) for example in examples if str(example.image_id) in shown_ids
    }


def _style_by_model(run: RunFolder, split: Split, captions: _CaptionsByModel) -> dict[str, dict[str, float]]:
    assert run.recipe and run.record.results
    styles = {}
    for model, texts in captions.items():
        styles[model] = caption_style_stats(texts, run.recipe.model.tokenizer)
        # The text does not show whether a caption hit the length limit, so that rate comes from the run's record.
        recorded_scores = run.record.results[model][split]
        if "cut_off" in recorded_scores:
            styles[model]["cut_off"] = recorded_scores["cut_off"]
    return styles


def _bootstrap_models(by_model: Mapping[str, MetricMeasurement]) -> MetricResults:
    """Returns each model's score and the last model's gains, with intervals from one paired bootstrap."""
    measurements = list(by_model.values())
    scores = [measurement.corpus_score() for measurement in measurements]
    resampled_scores = bootstrap_scores(measurements, RESAMPLES, seed=0)

    def gain_over(index: int) -> Estimate:
        return _estimate(scores[-1] - scores[index], resampled_scores[-1] - resampled_scores[index])

    return MetricResults(
        by_model={model: _estimate(scores[index], resampled_scores[index]) for index, model in enumerate(by_model)},
        gain=gain_over(-2) if len(scores) >= 2 else None,
        overall=gain_over(0) if len(scores) >= 3 else None,
    )


def _estimate(value: float, resampled_values: np.ndarray) -> Estimate:
    low, high = percentile_interval(resampled_values)
    return Estimate(value=value, low=low, high=high)


def _build_gallery(
    examples: Sequence[Example], captions: _CaptionsByModel, cider: Mapping[str, list[float]]
) -> dict[str, list[GalleryImage]]:
    """Returns the images whose CIDEr the last model changed most, and some random ones. `cider` may be empty."""
    scores = list(cider.values())
    gains = np.subtract(scores[-1], scores[-2]) if len(scores) > 1 else np.zeros(len(examples))
    ascending = gains.argsort(kind="stable").tolist()
    descending = ascending[::-1]

    random_count = min(GALLERY_GROUP_SIZE, len(examples))
    rows_by_heading = {
        "Largest gains": [row for row in descending[:GALLERY_GROUP_SIZE] if gains[row] > 0],
        "Largest losses": [row for row in ascending[:GALLERY_GROUP_SIZE] if gains[row] < 0],
        "Drawn at random": random.Random(0).sample(range(len(examples)), random_count),
    }

    def gallery_image(row: int) -> GalleryImage:
        example = examples[row]
        return GalleryImage(
            name=example.path.name or str(example.image_id),
            jpeg=thumbnail(example.path),
            references=list(example.captions[:MAX_REFERENCES_SHOWN]),
            captions={model: texts[row] for model, texts in captions.items()},
            cider={model: model_scores[row] for model, model_scores in cider.items()},
        )

    gallery = {}
    for heading, rows in rows_by_heading.items():
        if rows:
            gallery[heading] = [gallery_image(row) for row in rows]
    return gallery
