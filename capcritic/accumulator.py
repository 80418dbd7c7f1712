"""`capcritic.Accumulator` computes corpus scores in a loop that sees one batch at a time, in one process or several."""

import sys
import warnings
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self

import capcritic
from capcritic.common.errors import CapcriticWarning, DataError, RequestError
from capcritic.common.readers import CaptionData
from capcritic.common.readers.options import ReadOptions
from capcritic.reward_server.evaluation.evaluator import Evaluation, Evaluator
from capcritic.reward_server.labels import Label
from capcritic.reward_server.scorer_arguments import json_safe_text, read_list_argument, read_references_argument


@dataclass(frozen=True)
class _Prediction:
    """One image's predicted caption, with any references that were passed to `update` for that image."""

    caption: str
    references: tuple[str, ...]


class Accumulator:
    """Collects captions batch by batch with `update`, and scores them all as one corpus with `compute`.

    It stores the text and not running scores, since CIDEr's frequencies and BLEU's counts depend on the whole corpus.
    `references` and the options mean the same as in `capcritic.evaluate`. Without `references`, each call to `update`
    must pass its batch's references.
    """

    def __init__(self, references: CaptionData | None = None, **options: Any) -> None:
        self._references = references
        self._options = options
        self._kept_evaluator: Evaluator | None = None
        self._load_evaluator()  # This also checks the options at once, and not after an epoch.
        self._reading = ReadOptions.from_keywords(reference_separator=options.get("reference_separator"))
        self.reset()

    def reset(self) -> None:
        """Forgets all captions, ready for the next evaluation."""
        self._by_id: dict[str, _Prediction] = {}
        self._without_ids: list[_Prediction] = []

    def update(
        self, captions: Iterable[str], references: Iterable[Any] | None = None, image_ids: Iterable[Any] | None = None
    ) -> None:
        """Adds one batch. `references` and `image_ids` have an entry for each caption.

        With `image_ids`, an image that a sampler repeats counts once.
        """
        texts = [json_safe_text(caption) for caption in read_list_argument("captions", captions)]
        self._require_one_source_of_references(references, image_ids)
        labels = self._read_labels(references, image_ids, len(texts))

        for text, label in zip(texts, labels, strict=True):
            earlier = self._by_id.get(label.image_id)
            if earlier is not None and earlier.caption != text:
                raise DataError(f"Image {label.image_id!r} has had another caption. Call reset() between evaluations.")
            self._add(label.image_id, _Prediction(text, label.references or ()))

    def merge(self, *others: "Accumulator") -> Self:
        """Adds the captions of other accumulators, and returns this accumulator.

        A repeated image keeps its first caption.
        """
        for other in others:
            self._add_all(other._by_id, other._without_ids)
        return self

    def compute(self, sync: bool = True) -> Evaluation:
        """Returns the scores of all captions since the last reset.

        Under torch.distributed, every process must call it, and gets the scores of all processes' captions. With
        `sync=False`, a process scores only its own captions.
        """
        distributed = _running_torch_distributed() if sync else None
        if distributed is None:
            return self._evaluate(self._by_id, self._without_ids)

        gathered = self._all_gather(distributed)
        if gathered._without_ids and distributed.get_world_size() > 1:
            message = "Without image_ids, the images that a sampler repeats to fill its last batch count twice."
            warnings.warn(message, CapcriticWarning, stacklevel=2)
        return self._evaluate(gathered._by_id, gathered._without_ids)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the models out of a copy, which loads its own if it ever computes."""
        return vars(self) | {"_kept_evaluator": None}

    def _require_one_source_of_references(self, references: object, image_ids: object) -> None:
        uses_batch_references = self._references is None and references is not None
        uses_initial_references = self._references is not None and references is None and image_ids is not None
        if not uses_batch_references and not uses_initial_references:
            raise RequestError("Give references with each update, or else give them at the start, and image_ids here.")

    def _read_labels(
        self, references: Iterable[Any] | None, image_ids: Iterable[Any] | None, count: int
    ) -> list[Label]:
        """Returns the id and the references of each of a batch's `count` captions."""
        absent = [None] * count
        ids = absent if image_ids is None else read_list_argument("image_ids", image_ids, count)
        reference_lists = absent if references is None else read_references_argument(references, count)

        labels = []
        for image_id, image_references in zip(ids, reference_lists, strict=True):
            labels.append(Label.from_row(image_id, image_references, self._reading) or Label())
        return labels

    def _all_gather(self, distributed: ModuleType) -> Self:
        """Returns a new accumulator with the captions of every process."""
        states: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(states, (self._by_id, self._without_ids))

        gathered = copy(self)
        gathered.reset()
        for by_id, without_ids in states:
            gathered._add_all(by_id, without_ids)
        return gathered

    def _evaluate(self, by_id: dict[str, _Prediction], without_ids: list[_Prediction]) -> Evaluation:
        if by_id and without_ids:
            raise DataError("Give image_ids in all updates or in none.")
        if not by_id and not without_ids:
            raise DataError("There has been no update.")

        predictions: dict[Any, _Prediction] = by_id or dict(enumerate(without_ids))
        captions = {image_id: prediction.caption for image_id, prediction in predictions.items()}
        references = self._references
        if references is None:
            references = {image_id: list(prediction.references) for image_id, prediction in predictions.items()}

        # Scoring settles an evaluator's tokenizer and may drop some of its metrics, so it is done on a copy.
        evaluator = self._load_evaluator()
        evaluator_copy = replace(evaluator, rewards=dict(evaluator.rewards))
        return capcritic._evaluate_with(evaluator_copy, captions, references)

    def _load_evaluator(self) -> Evaluator:
        """Returns an evaluator, and keeps it unless its models are on a GPU, whose memory training needs."""
        evaluator = self._kept_evaluator or capcritic._make_evaluator(**self._options)
        if self._options.get("device", "cpu") == "cpu":
            self._kept_evaluator = evaluator
        return evaluator

    def _add_all(self, by_id: dict[str, _Prediction], without_ids: list[_Prediction]) -> None:
        self._without_ids += without_ids
        for image_id, prediction in by_id.items():
            self._add(image_id, prediction)

    def _add(self, image_id: str, prediction: _Prediction) -> None:
        if not image_id:
            self._without_ids.append(prediction)
            return

        earlier = self._by_id.get(image_id)
        if earlier is None:
            self._by_id[image_id] = prediction
            return

        # A data set with a row for each caption brings an image's references one at a time.
        new_references = [text for text in prediction.references if text not in earlier.references]
        self._by_id[image_id] = _Prediction(earlier.caption, (*earlier.references, *new_references))


def _running_torch_distributed() -> ModuleType | None:
    """Returns `torch.distributed` if it has a process group. It never imports torch, which may not be installed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None
