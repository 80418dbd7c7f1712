"""METEOR's five million paraphrases, as an index of hashes that is built once and kept in the user's cache."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel
from capcritic.common.console import say
from capcritic.common.errors import RewardError, StorageError
from capcritic.common.files import default_cache, write_atomically
from capcritic.reward_server.kernels.ngrams import FNV_PRIME, HASH_START
from capcritic.reward_server.rewards.english import coco_folder

FORMAT_VERSION = 1
LONGEST_PHRASE = 7
_SPACE, _NEWLINE = 32, 10
_BYTES_AT_ONCE = 2**24


class Paraphrases(NamedTuple):
    """Phrase `i` has the hash `keys[i]`, and may be put as any of `partners[starts[i]:starts[i + 1]]`."""

    keys: NDArray[np.uint64]
    starts: NDArray[np.int32]
    partners: NDArray[np.int32]

    def phrases_in(self, sentences: Sequence[Sequence[str]]) -> NDArray[np.int32]:
        """For each word and each length, the number of the phrase that starts there, or -1."""
        text = "".join(f"{' '.join(words)}\n" for words in sentences if words).encode(errors="surrogatepass")
        hashes = np.zeros((sum(map(len, sentences)), LONGEST_PHRASE), np.uint64)
        _hash_phrases(np.frombuffer(text, np.uint8), hashes)
        order = hashes.argsort(None)  # In order, each search begins where the last one ended.
        found = np.empty(hashes.size, np.int32)
        found[order] = self.keys.searchsorted(hashes.ravel()[order]).clip(max=len(self.keys) - 1)
        return np.where(self.keys[found] == hashes.ravel(), found, np.int32(-1)).reshape(hashes.shape)


@cache
def paraphrases() -> Paraphrases:
    table = coco_folder("meteor") / "data" / "paraphrase-en.gz"
    try:
        kept = default_cache() / "meteor" / f"paraphrases-v{FORMAT_VERSION}-{table.stat().st_size}.npz"
        # A zip file has checksums, so one that is damaged is built again.
        with suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile), np.load(kept) as arrays:
            return Paraphrases(*(arrays[name] for name in Paraphrases._fields))
        say("Indexing METEOR's paraphrases. This is done once.")
        index = _indexed(table)
    except (OSError, EOFError, zlib.error) as error:
        raise RewardError(
            f"Cannot read METEOR's paraphrases in {table} ({error}). Install pycocoevalcap again."
        ) from error
    np.savez(content := io.BytesIO(), keys=index.keys, starts=index.starts, partners=index.partners)
    try:
        write_atomically(kept, content.getvalue())
    except StorageError as error:
        say(f"The index cannot be kept, so every start builds it again. Set CAPCRITIC_CACHE to a folder. {error}")
    return index


def _indexed(table: Path) -> Paraphrases:
    """An entry has three lines: a probability, which METEOR does not use, a phrase, and its paraphrase."""
    parts = []
    with gzip.open(table) as file:
        while text := file.read(_BYTES_AT_ONCE) + file.readline():
            parts.append(np.empty(text.count(b"\n"), np.uint64))
            _hash_lines(np.frombuffer(text, np.uint8), parts[-1])
    keys, numbers = np.unique(np.concatenate(parts).reshape(-1, 3)[:, 1:].ravel(), return_inverse=True)
    phrases, partners = numbers.astype(np.int32).reshape(-1, 2).T
    starts = np.append(0, np.bincount(phrases, minlength=len(keys)).cumsum()).astype(np.int32)
    return Paraphrases(keys, starts, partners[phrases.argsort(kind="stable")])


@kernel
def _hash_lines(text: NDArray[np.uint8], hashes: NDArray[np.uint64]) -> int:
    line, state = 0, HASH_START
    for byte in text:
        if byte == _NEWLINE:
            hashes[line], state = state, HASH_START
            line += 1
        else:
            state = (state ^ np.uint64(byte)) * FNV_PRIME
    return line


@kernel
def _hash_phrases(text: NDArray[np.uint8], hashes: NDArray[np.uint64]) -> int:
    word = 0
    for start in range(len(text)):
        if start and text[start - 1] != _SPACE and text[start - 1] != _NEWLINE:
            continue
        length, state = 0, HASH_START
        for at in range(start, len(text)):
            if text[at] == _SPACE or text[at] == _NEWLINE:
                hashes[word, length] = state
                length += 1
                if text[at] == _NEWLINE or length == LONGEST_PHRASE:
                    break
            state = (state ^ np.uint64(text[at])) * FNV_PRIME
        word += 1
    return word
