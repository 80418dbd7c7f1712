"""What a report needs a run's data for. It is worked out once and kept in the run, so the data may then move."""

import json
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from capcritic.common.caption_stats import repeated_share
from capcritic.common.dataset import Example
from capcritic.common.errors import StorageError
from capcritic.common.files import read_record
from capcritic.common.tokenizer import tokenize
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.evaluation.bootstrap import interval_of, resampled
from capcritic.reward_server.evaluation.metrics import Measured, batch_of, mean_of, measure
from capcritic.reward_server.rewards.registry import canonical, find_rewards
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.services.report.exhibits import IMAGES_IN_A_GROUP, MOST_REFERENCES, Exhibit, style_of, thumbnail
from capcritic.services.report.judge import JUDGE, Judge, judged_groups
from capcritic.services.report.other_rewards import OtherRewards
from capcritic.services.train.data import TrainingData
from capcritic.services.train.image_rewards import ImageRewards
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import RunFolder

FINDINGS = "findings.json"
RESAMPLES = 1000
_METRICS = {"CIDEr": "cider", "BLEU-4": "bleu_4", "ROUGE-L": "rouge_l"}
FINDS, REPEATS = "Finds its photo", "Repeated pairs"
REWARD_OF = _METRICS | {FINDS: JUDGE, REPEATS: "repetition_penalty"}
"""A run that trained on a measure's reward is no longer judged fairly by it."""
_FLAWS = {"bad_endings": "bad endings", "repetition": "repetition"}
_JUMP, _FAR_ABOVE_PEOPLE = 0.05, 0.15
_MOST_CUT_OFF = 0.1


class Estimate(BaseModel):
    value: float
    low: float
    high: float


class Scored(BaseModel):
    by_model: dict[str, Estimate]
    gain: Estimate | None
    """Of the last model over the one before it."""
    overall: Estimate | None = None
    """Of the last model over the first, where there are three."""


class SplitFindings(BaseModel):
    images: int
    metrics: dict[str, Scored]
    shares: dict[str, Scored] = {}
    among: int | None = None
    """How many photos a caption was to find its own among."""
    style: dict[str, dict[str, float]]
    """By model, and for "references", of each image's first."""

    @property
    def is_cut_off(self) -> bool:
        """Whether many of the last model's captions are. It is a flaw even if the model before it had it too."""
        last = [style for author, style in self.style.items() if author != "references"][-1]
        return last.get("cut_off", 0) > _MOST_CUT_OFF

    @property
    def flaws(self) -> list[str]:
        """What is wrong with the last model's captions, whatever their scores."""
        models = [style for author, style in self.style.items() if author != "references"]
        first, last, found = models[-2:][0], models[-1], []
        for name, title in _FLAWS.items():
            usual = self.style.get("references", {}).get(name, 0)
            if name in last and last[name] > min(max(first[name], usual) + _JUMP, usual + _FAR_ABOVE_PEOPLE):
                found.append(title)
        if self.is_cut_off:
            found.append("being cut off at decoding.max_length")
        return found


class Findings(BaseModel):
    format_version: int = 2
    splits: dict[str, SplitFindings]
    gallery: dict[str, list[Exhibit]]
    """From the validation split, so that reading it spends no test data."""


def find(run: RunFolder, data: TrainingData, judge: Judge | None, others: OtherRewards) -> Findings:
    assert run.recipe and run.record.results
    tokenizer, findings = run.recipe.model.tokenizer, Findings(splits={}, gallery={})
    trained_on = ImageRewards.read(run.path)
    for split in (split for split in data.photos if split != "train"):
        examples = [photo.example for photo in data.photos[split]]
        captions = {model: _captions(run.path, split, model, len(examples)) for model in run.record.results}
        measured: dict[str, dict[str, Measured]] = {}
        written = dict(captions)
        if data.is_captioned(split):
            referenced = prepare_set(
                data.caption_set(split, run.recipe.model), find_rewards(_METRICS.values(), {}), NO_MODELS
            )
            by_model = {
                model: measure(batch_of(texts, referenced.data), referenced.rewards)
                for model, texts in captions.items()
            }
            measured = {
                title: {model: each[name] for model, each in by_model.items()} for title, name in _METRICS.items()
            }
            written["references"] = [example.captions[0] for example in examples]
        if others.rewards:
            also = others.measured(captions, data.caption_set(split, run.recipe.model, whole=True))
            measured |= {name: each for name, each in also.items() if name not in _METRICS.values()}
        for name, scores in trained_on.splits.get(split, {}).items():
            if canonical(name) not in (*_METRICS.values(), *measured):
                measured[name] = {model: mean_of(scores[model]) for model in captions}
        style = {author: style_of(texts, tokenizer) for author, texts in written.items()}
        for model, by_split in run.record.results.items():
            if "cut_off" in by_split[split]:
                style[model]["cut_off"] = by_split[split]["cut_off"]
        shares = {REPEATS: _scored({model: repetition_of(texts, tokenizer) for model, texts in captions.items()})}
        if judge:
            photos = data.caption_set(split, run.recipe.model, whole=True).photos
            finds = {model: mean_of(judge.finds(texts, photos)) for model, texts in captions.items()}
            shares = {FINDS: _scored(finds)} | shares
        findings.splits[split] = SplitFindings(
            images=len(examples),
            metrics={title: _scored(each) for title, each in measured.items()},
            shares=shares,
            among=len(judged_groups(len(examples))[0]) if judge else None,
            style=style,
        )
        if split == "val":
            cider = {model: each.image_scores() for model, each in measured.get("CIDEr", {}).items()}
            findings.gallery = _gallery(examples, captions, cider)
    return findings


def read_findings(run: RunFolder) -> Findings | None:
    if not (run.path / FINDINGS).exists():
        return None
    assert run.recipe
    findings = read_record(Findings, run.path / FINDINGS)
    for split, found in findings.splits.items():
        # Version 1 has no repetition, but the run's predictions are beside it.
        if lacking := [
            model for model, style in found.style.items() if "repetition" not in style and model != "references"
        ]:
            with suppress(StorageError):
                captions = {model: _captions(run.path, split, model, found.images) for model in lacking}
                found.style |= {model: style_of(texts, run.recipe.model.tokenizer) for model, texts in captions.items()}
    return findings


def _captions(run: Path, split: str, model: str, count: int) -> list[str]:
    path = predictions_path(run, split, model)
    try:
        return [row["caption"] for row, _ in zip(json.loads(path.read_bytes()), range(count), strict=True)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is missing, or is not as the run wrote it ({error}).") from error


def _scored(by_model: Mapping[str, Measured]) -> Scored:
    values, draws = [each.corpus_score() for each in by_model.values()], resampled([*by_model.values()], RESAMPLES, 0)

    def estimate(value: float, scores: np.ndarray) -> Estimate:
        low, high = interval_of(scores)
        return Estimate(value=value, low=low, high=high)

    gains = [estimate(values[-1] - value, draws[-1] - own) for value, own in zip(values[:-1], draws, strict=False)]
    estimates = dict(zip(by_model, map(estimate, values, draws), strict=True))
    return Scored(by_model=estimates, gain=gains[-1] if gains else None, overall=gains[0] if gains[1:] else None)


def repetition_of(captions: Sequence[str], tokenizer: str) -> Measured:
    return mean_of([repeated_share(tokenize(caption, tokenizer)) for caption in captions])


def _gallery(
    examples: Sequence[Example], captions: Mapping[str, list[str]], cider: Mapping[str, list[float]]
) -> dict[str, list[Exhibit]]:
    scores = [*cider.values()] or [[0.0] * len(examples)]
    gains = np.subtract(scores[-1], scores[-2:][0])
    order = gains.argsort(kind="stable").tolist()
    groups = {
        "Largest gains": [row for row in order[::-1][:IMAGES_IN_A_GROUP] if gains[row] > 0],
        "Largest losses": [row for row in order[:IMAGES_IN_A_GROUP] if gains[row] < 0],
        "Drawn at random": random.Random(0).sample(range(len(examples)), min(IMAGES_IN_A_GROUP, len(examples))),
    }

    def exhibit(row: int) -> Exhibit:
        return Exhibit(
            name=examples[row].path.name or str(examples[row].image_id),
            jpeg=thumbnail(examples[row].path),
            references=[*examples[row].captions[:MOST_REFERENCES]],
            captions={model: texts[row] for model, texts in captions.items()},
            cider={model: values[row] for model, values in cider.items()},
        )

    return {title: [*map(exhibit, rows)] for title, rows in groups.items() if rows}
