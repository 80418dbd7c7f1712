"""The batch of captions that a reward scores."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from capcritic.common.batching import batches_by_weight
from capcritic.common.errors import RequestError
from capcritic.common.photos import Photo
from capcritic.common.tokenizer import spaced_tokens_batch
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.needs import PROMPT
from capcritic.reward_server.sets.caption_set import CaptionSet

Derived = TypeVar("Derived")
_CHARACTERS_PER_SLICE = 100_000
# Every caption counts for at least this much, so that a slice of empty captions has an end too.
_CHARACTERS_PER_CAPTION = 10


@dataclass(frozen=True)
class Batch:
    """The captions to score, in one flat list. Every other list has one entry for each caption."""

    captions: list[str]
    """The text to score, without any prompt, reasoning or tags."""
    completions: list[str]
    """The captions exactly as the model wrote them, with any reasoning and tags."""
    image_ids: Sequence[str]
    data: CaptionSet
    """The set that holds the images' references."""
    numbers: NDArray[np.int64]
    """The index of each caption's image in `data`."""
    ended: NDArray[np.bool_]
    """Whether each caption ended by itself. It is False for a caption that was cut off at the length limit."""
    models: Models
    """The model server, which runs the reward's `models`."""
    photos: Sequence[Photo] = ()
    """The photo of each caption. The list is empty unless every caption has one."""
    end_token: bool = False
    """Whether the end of a caption is scored as one more word."""
    request: BaseModel | None = None
    """The request that is being answered, which holds any `RequestOptions`. It is None in evaluation."""
    columns: Mapping[str, list[Any]] = field(default_factory=dict)
    """The columns of the data that the rewards name in their `needs`, by column name."""
    _derived: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def references(self) -> list[list[str]]:
        """The reference captions of each caption's image, as the data spells them."""
        if not self.data.references:
            raise RequestError('A reward read references that it was not given. Add "references" to its `needs`.')
        references = self.data.as_written or self.data.references
        return [list(references[number]) for number in self.numbers.tolist()]

    @property
    def prompts(self) -> list[str]:
        """The prompt that each caption answers."""
        if PROMPT not in self.columns:
            raise RequestError('A reward read prompts that it was not given. Add "prompt" to its `needs`.')
        return self.columns[PROMPT]

    @cached_property
    def tokenized(self) -> list[str]:
        """The captions as the set's tokenizer splits them, with a space between the tokens."""
        return spaced_tokens_batch(self.captions, self.data.tokenizer)

    @cached_property
    def with_end_token(self) -> NDArray[np.bool_]:
        """Whether each caption gets the end token.

        An empty caption does not, or it would be rewarded for saying nothing.
        """
        if not self.end_token:
            return np.zeros_like(self.ended)
        has_words = np.array([bool(text.strip()) for text in self.tokenized], np.bool_)
        return self.ended & has_words

    def derived(self, compute: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """Returns `compute(batch, *arguments)` and caches it, so that several rewards can share one result."""
        key = (compute, *arguments)
        if key not in self._derived:
            self._derived[key] = compute(self, *arguments)
        return self._derived[key]

    def with_captions(self, rows: Sequence[int], captions: list[str], ended: Sequence[bool]) -> "Batch":
        """Returns a batch of other captions, of which caption i describes the image of row `rows[i]` of this batch."""
        columns = {}
        for name, values in self.columns.items():
            columns[name] = [values[row] for row in rows]

        return replace(
            self,
            captions=captions,
            completions=captions,
            image_ids=[self.image_ids[row] for row in rows],
            numbers=self.numbers[list(rows)],
            ended=np.array(ended, np.bool_),
            photos=[self.photos[row] for row in rows] if self.photos else (),
            columns=columns,
            _derived={},
        )

    def slices(self) -> Iterator[range]:
        """Yields the captions' rows a few hundred at a time, for a reward that lacks the memory for all at once."""
        for rows in batches_by_weight(range(len(self.captions)), self._characters_in_row, _CHARACTERS_PER_SLICE):
            yield range(rows[0], rows[-1] + 1)

    def _characters_in_row(self, row: int) -> int:
        """Returns how much text a row adds to a slice. An image's references count with its first caption."""
        image = self.numbers[row]
        starts_an_image = row == 0 or image != self.numbers[row - 1]
        if self.data.references and starts_an_image:
            return len(self.captions[row]) + sum(map(len, self.data.references[image]))
        return len(self.captions[row]) + _CHARACTERS_PER_CAPTION
