"""Replacements for pycocoevalcap's classes, so that code written for them switches by changing its imports.

Public names and parameters are pycocoevalcap's own. The scorers take tokenized text: `gts` maps each image's id to its
references, and `res` maps it to a list of one predicted caption. Each `compute_score` returns the corpus score and the
score of each image.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import CapcriticError, CapcriticWarning, DataError, SettingError, format_name_list
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS, MAX_CAPTIONS_PER_IMAGE
from capcritic.common.tokenizer import tokenizer_function, unsuitable_tokenizer_warning
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.evaluation.metrics import MetricMeasurement, make_metric_batch, measure
from capcritic.reward_server.evaluation.score_warnings import few_images_warning
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Batch
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.spice import SpiceScores, run_spice, tokenized_english_inputs
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet

__all__ = ["Bleu", "COCOEvalCap", "Cider", "Meteor", "PTBTokenizer", "Rouge", "Spice"]

_CaptionsById = Mapping[Any, Sequence[str]]


class PTBTokenizer:
    """The Penn Treebank tokenizer that pycocoevalcap uses, without Java."""

    def tokenize(self, captions_for_image: Mapping[Any, Sequence[Any]]) -> dict[Any, list[str]]:
        """Returns each image's captions as tokens joined by spaces. A caption is `{"caption": text}`, or the text."""
        texts_by_image = {}
        all_texts = []
        for image_id, captions in captions_for_image.items():
            texts_by_image[image_id] = _caption_texts(image_id, captions)
            all_texts.extend(texts_by_image[image_id])
        _warn(unsuitable_tokenizer_warning(all_texts, "ptb", 'capcritic.evaluate(..., tokenizer="unicode")'))

        tokenize = tokenizer_function("ptb")
        tokenized = {}
        for image_id, texts in texts_by_image.items():
            if texts:
                tokenized[image_id] = [tokenize(text) for text in texts]
        return tokenized


class Bleu:
    """The scorer of BLEU-1 to BLEU-`n`, with pycocoevalcap's interface."""

    def __init__(self, n: int = 4) -> None:
        if n not in range(1, 5):
            raise SettingError(f"BLEU's order is 1 to 4, not {n!r}.")
        self._max_order = n

    def compute_score(
        self, gts: _CaptionsById, res: _CaptionsById, verbose: int = 0
    ) -> tuple[list[float], list[list[float]]]:
        """Returns the corpus score and the images' scores for each order. `verbose` is accepted and ignored."""
        metrics = [f"bleu_{order}" for order in range(1, self._max_order + 1)]
        captions, references = _align_captions(gts, res)
        measurements = _measure_batch(_make_batch(captions, references), metrics).values()

        corpus_scores = [measurement.corpus_score() for measurement in measurements]
        image_scores = [measurement.image_scores() for measurement in measurements]
        return corpus_scores, image_scores

    def method(self) -> str:
        return "Bleu"


class Rouge:
    """The ROUGE-L scorer, with pycocoevalcap's interface."""

    def compute_score(self, gts: _CaptionsById, res: _CaptionsById) -> tuple[np.float64, NDArray[np.float64]]:
        captions, references = _align_captions(gts, res)
        escaped_captions = [_escape_words(caption) if caption.strip() else "" for caption in captions]
        escaped_references = []
        for image_references in references:
            escaped_references.append([_escape_words(reference) for reference in image_references])
        return _as_numpy_scores(_measure_metric("rouge_l", escaped_captions, escaped_references))

    def calc_score(self, candidate: Sequence[str], refs: Sequence[str]) -> float:
        """Returns the score of one image. `candidate` is a list of one caption."""
        score, _ = self.compute_score({0: refs}, {0: candidate})
        return float(score)

    def method(self) -> str:
        return "Rouge"


class Cider:
    """The CIDEr-D scorer. Its document frequencies come from the references that it is given."""

    def __init__(self, test: None = None, refs: None = None, n: int = 4, sigma: float = 6.0) -> None:
        if n != 4 or sigma != 6.0:
            raise SettingError("CIDEr-D is computed with n=4 and sigma=6.0 only.")

    def compute_score(self, gts: _CaptionsById, res: _CaptionsById) -> tuple[np.float64, NDArray[np.float64]]:
        captions, references = _align_captions(gts, res)
        measurement = _measure_metric("cider", captions, references)
        if len(gts) == 1:
            _warn(few_images_warning("CIDEr", BUILT_IN["cider"], image_count=1))
        return _as_numpy_scores(measurement)

    def method(self) -> str:
        return "CIDEr"


class Meteor:
    """The METEOR 1.5 scorer, for English."""

    def __init__(self) -> None:
        calls.require_installed(BUILT_IN["meteor"])

    def compute_score(self, gts: _CaptionsById, res: _CaptionsById) -> tuple[float, list[float]]:
        captions, references = _align_captions(gts, res)
        measurement = _measure_metric("meteor", captions, references)
        return measurement.corpus_score(), measurement.image_scores()

    def method(self) -> str:
        return "METEOR"


class Spice:
    """The SPICE scorer, which needs Java."""

    def __init__(self) -> None:
        calls.require_installed(BUILT_IN["spice"])

    def compute_score(self, gts: _CaptionsById, res: _CaptionsById) -> tuple[np.float64, list[SpiceScores]]:
        """Returns the mean F-score and each image's scores. As in pycocoevalcap, the images are sorted by id."""
        captions, references = _align_captions(dict(sorted(gts.items())), res)
        batch = _make_batch(captions, references)
        image_scores = run_spice(*tokenized_english_inputs(batch, "SPICE"))

        f_scores = [scores["All"]["f"] for scores in image_scores]
        return np.float64(np.mean(f_scores)), image_scores

    def method(self) -> str:
        return "SPICE"


_SCORER_CLASSES: dict[str, Any] = {"Bleu": Bleu, "METEOR": Meteor, "ROUGE_L": Rouge, "CIDEr": Cider, "SPICE": Spice}


class COCOEvalCap:
    """Runs every scorer on pycocotools' objects. METEOR and SPICE are left out, with a warning, if not installed."""

    def __init__(self, coco: Any, cocoRes: Any) -> None:
        self.coco = coco
        self.cocoRes = cocoRes
        self.params = {"image_id": coco.getImgIds()}
        self.eval: dict[str, float] = {}
        self.imgToEval: dict[Any, dict[str, Any]] = {}
        self.evalImgs: list[dict[str, Any]] = []

    def evaluate(self) -> None:
        """Scores the images in `params["image_id"]`, and prints the corpus scores.

        The results are left in `eval`, `imgToEval` and `evalImgs`.
        """
        image_ids = sorted(self.params["image_id"])
        tokenizer = PTBTokenizer()
        gts = tokenizer.tokenize({image_id: self.coco.imgToAnns.get(image_id, []) for image_id in image_ids})
        res = tokenizer.tokenize({image_id: self.cocoRes.imgToAnns.get(image_id, []) for image_id in image_ids})
        self.imgToEval = {image_id: {"image_id": image_id} for image_id in self.params["image_id"]}

        for name, scorer_class in _SCORER_CLASSES.items():
            try:
                scorer = scorer_class()
            except CapcriticError as error:
                _warn(f"{name} is left out. {error}")
                continue

            corpus_score, image_scores = scorer.compute_score(gts, res)
            if scorer_class is Bleu:
                for index in range(len(corpus_score)):
                    self._record(f"Bleu_{index + 1}", corpus_score[index], gts, image_scores[index])
            else:
                self._record(name, corpus_score, gts, image_scores)
        self.evalImgs = list(self.imgToEval.values())

    def _record(self, key: str, corpus_score: float, image_ids: Iterable[Any], image_scores: Iterable[Any]) -> None:
        self.eval[key] = corpus_score
        for image_id, score in zip(image_ids, image_scores, strict=True):
            self.imgToEval[image_id][key] = score
        print(f"{key}: {corpus_score:.3f}")


def _caption_texts(image_id: object, captions: Any) -> list[str]:
    """Returns the text of one image's captions.

    Raises `DataError` if a caption is not text, or if the captions exceed the size limits.

    Unlike `capcritic.evaluate`, this cleans nothing and drops nothing, since the scores must be pycocoevalcap's.
    """
    is_single_caption = isinstance(captions, str | Mapping) or not isinstance(captions, Iterable)
    items = [captions] if is_single_caption else captions

    texts = []
    for item in items:
        text = item.get("caption") if isinstance(item, Mapping) else item
        if not isinstance(text, str):
            raise DataError(f"Image {image_id!r}: a caption is text, or a record with 'caption', not {text!r:.80}.")
        texts.append(text)

    if len(texts) > MAX_CAPTIONS_PER_IMAGE or any(len(text) > MAX_CAPTION_CHARACTERS for text in texts):
        limits = f"{MAX_CAPTIONS_PER_IMAGE:,} captions of {MAX_CAPTION_CHARACTERS:,} characters"
        raise DataError(f"Image {image_id!r} is past the limit of {limits}.")
    return texts


def _align_captions(gts: _CaptionsById, res: _CaptionsById) -> tuple[list[str], list[list[str]]]:
    """Returns each image's prediction and its references, in the order of `gts`."""
    _require_ids(gts, res, "a prediction")
    _require_ids(res, gts, "references")
    predictions = {image_id: _caption_texts(image_id, res[image_id]) for image_id in gts}
    references = {image_id: _caption_texts(image_id, gts[image_id]) for image_id in gts}

    wrong_count_ids = [image_id for image_id, texts in predictions.items() if len(texts) != 1]
    if wrong_count_ids:
        raise DataError(
            f"{len(wrong_count_ids):,} id(s) do not have exactly one prediction: {format_name_list(wrong_count_ids)}."
        )

    blank_ids = [image_id for image_id, texts in references.items() if not "".join(texts).strip()]
    if blank_ids:
        raise DataError(
            f"{len(blank_ids):,} image(s) have no reference with a word in it: {format_name_list(blank_ids)}."
        )
    return [texts[0] for texts in predictions.values()], list(references.values())


def _require_ids(expected: _CaptionsById, actual: _CaptionsById, content: str) -> None:
    """Raises `DataError` if `actual` lacks an id of `expected`. `content` says what `actual` holds for an id."""
    missing_ids = [image_id for image_id in expected if image_id not in actual]
    if missing_ids:
        raise DataError(
            f"{len(missing_ids):,} of {len(expected):,} ids lack {content}: {format_name_list(missing_ids)}."
        )


def _escape_words(text: str) -> str:
    """Encodes each word so that our whitespace tokenizer splits the text exactly as pycocoevalcap's ROUGE-L does.

    pycocoevalcap splits at every single space and nowhere else, so two spaces in a row make an empty word.
    """
    return " ".join(f"<{word.encode(errors='surrogatepass').hex()}>" for word in text.split(" "))


def _make_batch(captions: list[str], references: list[list[str]]) -> Batch:
    # The images are only ever addressed by position, so they need no ids.
    data = CaptionSet([""] * len(references), references, tokenizer="whitespace")
    return make_metric_batch(captions, data)


def _measure_batch(batch: Batch, metrics: Sequence[str]) -> dict[str, MetricMeasurement]:
    prepared = prepare_set(batch.data, {name: BUILT_IN[name] for name in metrics}, NO_MODELS)
    return measure(batch, prepared.rewards)


def _measure_metric(metric: str, captions: list[str], references: list[list[str]]) -> MetricMeasurement:
    batch = _make_batch(captions, references)
    return _measure_batch(batch, [metric])[metric]


def _as_numpy_scores(measurement: MetricMeasurement) -> tuple[np.float64, NDArray[np.float64]]:
    return np.float64(measurement.corpus_score()), np.array(measurement.image_scores())


def _warn(message: str | None) -> None:
    if message:
        # Level 3 is the user's line that called one of this module's methods.
        warnings.warn(message, CapcriticWarning, stacklevel=3)
