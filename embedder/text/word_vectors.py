"""A GloVe or fastText text file, read in place: the published ones hold two million words and take gigabytes."""

import codecs
import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RewardError

_WORDS_IN_MEMORY = 100_000


class WordVectors:
    """One pass notes where each word's line starts. A line is parsed when its word is first asked for."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path.resolve(), size
        self._starts: dict[bytes, int] = {}
        digest, start, other_sizes = hashlib.sha256(), 0, 0
        with path.open("rb") as file:
            for number, raw in enumerate(file, start=1):
                digest.update(raw)
                line = raw.removeprefix(codecs.BOM_UTF8).replace(b"\t", b" ").strip()
                numbers = line.count(b" ")
                # Splitting is slow, so it is kept for a header, aligned columns, and GloVe's entries of several words.
                if numbers != size:
                    numbers = len(line.split()) - 1
                is_header = not self._starts and numbers == 1 and line.replace(b" ", b"").isdigit()
                if numbers == size and not is_header:
                    self._starts.setdefault(line[: line.index(b" ")], start)
                elif line and not is_header:
                    other_sizes += 1
                    if numbers < size or other_sizes > len(self._starts):
                        raise ValueError(
                            f"{path}, line {number:,}: expected a word and {size} numbers, as text with spaces "
                            f"between them, but found {numbers} after the word"
                        )
                start += len(raw)
        if not self._starts:
            raise ValueError(f"{path} holds no word vectors")
        self.digest = digest.hexdigest()
        self.vector = lru_cache(_WORDS_IN_MEMORY)(self._read)

    def __contains__(self, word: str) -> bool:
        return word.encode(errors="replace") in self._starts

    def _read(self, word: str) -> NDArray[np.float32]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._starts[word.encode(errors="replace")])
                return np.array(file.readline().split()[1:], np.float32).reshape(self._size)
        except (OSError, ValueError) as error:
            raise RewardError(f"{self._path}: cannot read the vector of {word!r}: {error}") from error
