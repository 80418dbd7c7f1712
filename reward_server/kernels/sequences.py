"""Captions as sequences of words or of characters, in flat arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.kernels.ngrams import hash_words

_END_CHARACTER = "\n"  # White space is taken out of the captions, so none of them can spell it.


class Sequences(NamedTuple):
    """Caption `i` is `units[starts[i]:starts[i + 1]]`. If it has the end token, that is its last unit."""

    units: NDArray[Any]
    starts: NDArray[np.int64]


def words_of(tokenized: Sequence[str], ended: NDArray[np.bool_]) -> Sequences:
    words, lengths = hash_words(tokenized, ended)
    return Sequences(words, _starts(lengths))


def characters_of(captions: Sequence[str], ended: NDArray[np.bool_]) -> Sequences:
    """Code points, without white space."""
    # The space is the only white space that is printable, and replacing it is far quicker than splitting.
    packed = [text.replace(" ", "") if text.isprintable() else "".join(text.split()) for text in captions]
    texts = [text + _END_CHARACTER if end else text for text, end in zip(packed, ended.tolist(), strict=True)]
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    return Sequences(code_points, _starts(np.array([*map(len, texts)], np.int64)))


def _starts(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.append(0, lengths.cumsum())
