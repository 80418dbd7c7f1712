"""pycocoevalcap's classes, so that code written for them switches by changing its imports.

The scorers take tokenized text: `gts` maps each id to its references, and `res` to a list of one caption.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import CapcriticError, CapcriticWarning, DataError, SettingError, listed
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS, MAX_CAPTIONS_PER_IMAGE
from capcritic.common.tokenizer import tokenizer_function, unsplit_warning
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.evaluation.evaluator import few_images_warning
from capcritic.reward_server.evaluation.metrics import Measured, batch_of, measure
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Batch
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.spice import SpiceScores, english_tokens, spice
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet

__all__ = ["Bleu", "COCOEvalCap", "Cider", "Meteor", "PTBTokenizer", "Rouge", "Spice"]

_Tokenized = Mapping[Any, Sequence[str]]


class PTBTokenizer:
    def tokenize(self, captions_for_image: Mapping[Any, Sequence[Any]]) -> dict[Any, list[str]]:
        """Each caption is `{"caption": text}`, or the text itself."""
        texts = {key: _checked(key, captions) for key, captions in captions_for_image.items()}
        everything = [text for captions in texts.values() for text in captions]
        _warn(unsplit_warning(everything, "ptb", 'capcritic.evaluate(..., tokenizer="unicode")'))
        return {key: [*map(tokenizer_function("ptb"), captions)] for key, captions in texts.items() if captions}


class Bleu:
    def __init__(self, n: int = 4) -> None:
        if n not in range(1, 5):
            raise SettingError(f"BLEU's order is 1 to 4, not {n!r}.")
        self._n = n

    def compute_score(
        self, gts: _Tokenized, res: _Tokenized, verbose: int = 0
    ) -> tuple[list[float], list[list[float]]]:
        """`verbose` is accepted, and nothing is printed."""
        metrics = [f"bleu_{order}" for order in range(1, self._n + 1)]
        measured = _measure_batch(_batch(*_paired(gts, res)), *metrics).values()
        return [each.corpus_score() for each in measured], [each.image_scores() for each in measured]

    def method(self) -> str:
        return "Bleu"


class Rouge:
    def compute_score(self, gts: _Tokenized, res: _Tokenized) -> tuple[np.float64, NDArray[np.float64]]:
        captions, references = _paired(gts, res)

        def words(text: str) -> str:
            # pycocoevalcap cuts at every single space here, and nowhere else, so two in a row make an empty word.
            return " ".join(f"<{word.encode(errors='surrogatepass').hex()}>" for word in text.split(" "))

        captions = [words(text) if text.strip() else "" for text in captions]
        batch = _batch(captions, [[*map(words, texts)] for texts in references])
        return _mean_and_all(_measure_batch(batch, "rouge_l")["rouge_l"])

    def calc_score(self, candidate: Sequence[str], refs: Sequence[str]) -> float:
        return float(self.compute_score({0: refs}, {0: candidate})[0])

    def method(self) -> str:
        return "Rouge"


class Cider:
    def __init__(self, test: None = None, refs: None = None, n: int = 4, sigma: float = 6.0) -> None:
        if (n, sigma) != (4, 6.0):
            raise SettingError("CIDEr-D is computed with n=4 and sigma=6.0 only.")

    def compute_score(self, gts: _Tokenized, res: _Tokenized) -> tuple[np.float64, NDArray[np.float64]]:
        measured = _measure("cider", gts, res)
        if len(gts) == 1:
            _warn(few_images_warning("CIDEr", BUILT_IN["cider"], 1))
        return _mean_and_all(measured)

    def method(self) -> str:
        return "CIDEr"


class Meteor:
    def __init__(self) -> None:
        calls.require_installed(BUILT_IN["meteor"])

    def compute_score(self, gts: _Tokenized, res: _Tokenized) -> tuple[float, list[float]]:
        measured = _measure("meteor", gts, res)
        return measured.corpus_score(), measured.image_scores()

    def method(self) -> str:
        return "METEOR"


class Spice:
    def __init__(self) -> None:
        calls.require_installed(BUILT_IN["spice"])

    def compute_score(self, gts: _Tokenized, res: _Tokenized) -> tuple[np.float64, list[SpiceScores]]:
        """As in pycocoevalcap, this list alone is in the order of the sorted ids."""
        scores = spice(*english_tokens(_batch(*_paired(dict(sorted(gts.items())), res)), "SPICE"))
        return np.float64(np.mean([each["All"]["f"] for each in scores])), scores

    def method(self) -> str:
        return "SPICE"


class COCOEvalCap:
    """Takes pycocotools' objects. METEOR and SPICE are left out, with a warning, where they are not installed."""

    def __init__(self, coco: Any, cocoRes: Any) -> None:
        self.coco, self.cocoRes = coco, cocoRes
        self.params = {"image_id": coco.getImgIds()}
        self.eval: dict[str, float] = {}
        self.imgToEval: dict[Any, dict[str, Any]] = {}
        self.evalImgs: list[dict[str, Any]] = []

    def evaluate(self) -> None:
        ids = sorted(self.params["image_id"])
        gts, res = (
            PTBTokenizer().tokenize({key: source.imgToAnns.get(key, []) for key in ids})
            for source in (self.coco, self.cocoRes)
        )
        self.imgToEval = {key: {"image_id": key} for key in self.params["image_id"]}
        kinds: dict[str, Any] = {"Bleu": Bleu, "METEOR": Meteor, "ROUGE_L": Rouge, "CIDEr": Cider, "SPICE": Spice}
        for name, kind in kinds.items():
            try:
                scorer = kind()
            except CapcriticError as error:
                _warn(f"{name} is left out. {error}")
                continue
            score, scores = scorer.compute_score(gts, res)
            keys = [f"Bleu_{order}" for order in range(1, 5)] if kind is Bleu else [name]
            for key, total, values in zip(keys, *((score, scores) if keys[1:] else ([score], [scores])), strict=True):
                self.eval[key] = total
                for image_id, value in zip(gts, values, strict=True):
                    self.imgToEval[image_id][key] = value
                print(f"{key}: {total:.3f}")
        self.evalImgs = list(self.imgToEval.values())


def _checked(key: object, captions: object) -> list[str]:
    """Nothing is cleaned or left out, as `evaluate` would, since the scores must be pycocoevalcap's."""
    items = captions if isinstance(captions, Iterable) and not isinstance(captions, str | Mapping) else [captions]
    texts: list[Any] = [item.get("caption") if isinstance(item, Mapping) else item for item in items]
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise DataError(f"Image {key!r}: a caption is text, or a record with 'caption', not {wrong[0]!r:.80}.")
    if len(texts) > MAX_CAPTIONS_PER_IMAGE or any(len(text) > MAX_CAPTION_CHARACTERS for text in texts):
        limits = f"{MAX_CAPTIONS_PER_IMAGE:,} captions of {MAX_CAPTION_CHARACTERS:,} characters"
        raise DataError(f"Image {key!r} is past the limit of {limits}.")
    return texts


def _paired(gts: _Tokenized, res: _Tokenized) -> tuple[list[str], list[list[str]]]:
    for given, other, what in ((gts, res, "a prediction"), (res, gts, "references")):
        if lacking := [key for key in given if key not in other]:
            raise DataError(f"{len(lacking):,} of {len(given):,} ids lack {what}: {listed(lacking)}.")
    captions, references = ({key: _checked(key, source[key]) for key in gts} for source in (res, gts))
    if wrong := [key for key, texts in captions.items() if len(texts) != 1]:
        raise DataError(f"{len(wrong):,} id(s) do not have exactly one prediction: {listed(wrong)}.")
    if wrong := [key for key, texts in references.items() if not any(text.strip() for text in texts)]:
        raise DataError(f"{len(wrong):,} image(s) have no reference with a word in it: {listed(wrong)}.")
    return [text for (text,) in captions.values()], list(references.values())


def _measure(metric: str, gts: _Tokenized, res: _Tokenized) -> Measured:
    return _measure_batch(_batch(*_paired(gts, res)), metric)[metric]


def _batch(captions: list[str], references: list[list[str]]) -> Batch:
    data = CaptionSet([""] * len(references), references, tokenizer="whitespace")
    return batch_of(captions, data)


def _measure_batch(batch: Batch, *metrics: str) -> dict[str, Measured]:
    prepared = prepare_set(batch.data, {name: BUILT_IN[name] for name in metrics}, NO_MODELS)
    return measure(batch, prepared.rewards)


def _mean_and_all(measured: Measured) -> tuple[np.float64, NDArray[np.float64]]:
    return np.float64(measured.corpus_score()), np.array(measured.image_scores())


def _warn(message: str | None) -> None:
    if message:
        warnings.warn(message, CapcriticWarning, stacklevel=3)
