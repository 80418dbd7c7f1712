"""`capcritic.Accumulator`: a corpus score from a loop that sees one batch at a time, in one process or several."""

import sys
import warnings
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import capcritic
from capcritic.common.errors import CapcriticWarning, DataError, RequestError
from capcritic.common.readers import Captions
from capcritic.common.readers.options import Reading
from capcritic.reward_server.evaluation.evaluator import Evaluation
from capcritic.reward_server.scorer import Label, column_of, references_column, sendable


@dataclass(frozen=True)
class _Seen:
    caption: str
    references: tuple[str, ...]


class Accumulator:
    """It keeps the text, since CIDEr's frequencies and BLEU's counts are the whole corpus's, and not a batch's.

    `references` and the options are `capcritic.evaluate`'s. Without `references`, each update brings its own.
    """

    def __init__(self, references: Captions | None = None, **options: Any) -> None:
        # So that a wrong option fails now, and not after an epoch. It is not kept, or its models would hold memory that
        # training needs.
        capcritic._evaluator(**options)
        self._references, self._options = references, options
        self._reading = Reading.of(reference_separator=options.get("reference_separator"))
        self.reset()

    def reset(self) -> None:
        self._by_id: dict[str, _Seen] = {}
        self._without_ids: list[_Seen] = []

    def update(
        self, captions: Iterable[str], references: Iterable[Any] | None = None, image_ids: Iterable[Any] | None = None
    ) -> None:
        """Each list has an entry for each caption. With ids, an image that a sampler repeats counts once."""
        texts = [*map(sendable, column_of("captions", captions))]
        if (references is None) == (self._references is None) or (references is None and image_ids is None):
            raise RequestError("Give references with each update, or else give them at the start, and image_ids here.")
        absent = [None] * len(texts)
        ids = absent if image_ids is None else column_of("image_ids", image_ids, len(texts))
        by_image = absent if references is None else references_column(references, len(texts))
        labels = [Label.of(*row, self._reading) or Label() for row in zip(ids, by_image, strict=True)]
        for text, label in zip(texts, labels, strict=True):
            if self._by_id.get(label.image_id, _Seen(text, ())).caption != text:
                raise DataError(f"Image {label.image_id!r} has had another caption. Call reset() between evaluations.")
            self._add(label.image_id, _Seen(text, label.references or ()))

    def merge(self, *others: "Accumulator") -> Self:
        """Adds what they have seen. An image that several have seen keeps its first caption."""
        for other in others:
            self._add_all(other._by_id, other._without_ids)
        return self

    def compute(self, sync: bool = True) -> Evaluation:
        """Under torch.distributed, every process must call it, and gets the score of all, unless `sync` is False."""
        whole, distributed = self, sys.modules.get("torch.distributed")
        if sync and distributed and distributed.is_available() and distributed.is_initialized():
            shares: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(shares, (self._by_id, self._without_ids))
            (whole := copy(self)).reset()
            for share in shares:
                whole._add_all(*share)
            if whole._without_ids and len(shares) > 1:
                padded = "Without image_ids, the images that a sampler repeats to fill its last batch count twice."
                warnings.warn(padded, CapcriticWarning, stacklevel=2)
        if bool(whole._by_id) == bool(whole._without_ids):
            raise DataError(
                "Give image_ids in all updates or in none." if whole._by_id else "There has been no update."
            )
        seen: dict[Any, _Seen] = whole._by_id or dict(enumerate(whole._without_ids))
        own = {key: list(each.references) for key, each in seen.items()}
        captions = {key: each.caption for key, each in seen.items()}
        return capcritic.evaluate(captions, own if self._references is None else self._references, **self._options)

    def _add_all(self, by_id: dict[str, _Seen], without_ids: list[_Seen]) -> None:
        self._without_ids += without_ids
        for image_id, seen in by_id.items():
            self._add(image_id, seen)

    def _add(self, image_id: str, seen: _Seen) -> None:
        if not image_id:
            self._without_ids.append(seen)
            return
        # A data set with a row for each caption brings an image's references one at a time.
        held = self._by_id.setdefault(image_id, seen)
        more = (text for text in seen.references if text not in held.references)
        self._by_id[image_id] = _Seen(held.caption, (*held.references, *more))
