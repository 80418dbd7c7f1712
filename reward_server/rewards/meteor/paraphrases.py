"""Indexes METEOR's five million paraphrases by hash. The index is built once, and kept in the user's cache."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel
from capcritic.common.console import say
from capcritic.common.errors import RewardError, StorageError
from capcritic.common.files import default_cache, write_atomically
from capcritic.reward_server.kernels.ngrams import FNV_OFFSET_BASIS, FNV_PRIME
from capcritic.reward_server.rewards.english import pycocoevalcap_folder

FORMAT_VERSION = 1
MAX_PHRASE_WORDS = 7
_SPACE = ord(" ")
_NEWLINE = ord("\n")
_READ_CHUNK_BYTES = 2**24
# An entry of METEOR's table has a probability, which METEOR does not use, a phrase, and its paraphrase.
_LINES_PER_ENTRY = 3


class Paraphrases(NamedTuple):
    """The paraphrase table, in which a phrase's id is its index in `keys`.

    The cache file stores the arrays under these field names.
    """

    keys: NDArray[np.uint64]
    """The sorted hashes of all phrases."""
    starts: NDArray[np.int32]
    partners: NDArray[np.int32]
    """The ids of the paraphrases of each phrase `i`, at `partners[starts[i]:starts[i + 1]]`."""

    def find_phrases(self, sentences: Sequence[Sequence[str]]) -> NDArray[np.int32]:
        """Returns [words, MAX_PHRASE_WORDS]: the id of the phrase of each length that starts at each word, or -1."""
        lines = [" ".join(words) + "\n" for words in sentences if words]
        text = "".join(lines).encode(errors="surrogatepass")
        word_count = sum(map(len, sentences))
        hashes = np.zeros((word_count, MAX_PHRASE_WORDS), np.uint64)
        _hash_phrases(np.frombuffer(text, np.uint8), hashes)

        # Searching in sorted order is faster, because each search starts where the previous one ended.
        flat_hashes = hashes.ravel()
        order = flat_hashes.argsort()
        nearest_ids = np.empty(len(flat_hashes), np.int32)
        nearest_ids[order] = self.keys.searchsorted(flat_hashes[order]).clip(max=len(self.keys) - 1)

        is_in_table = self.keys[nearest_ids] == flat_hashes
        return np.where(is_in_table, nearest_ids, np.int32(-1)).reshape(hashes.shape)


@cache
def load_paraphrases() -> Paraphrases:
    """Returns the paraphrase table from the user's cache. If it is not there, it is built and saved first."""
    table_path = pycocoevalcap_folder("meteor") / "data" / "paraphrase-en.gz"
    try:
        cache_path = default_cache() / "meteor" / f"paraphrases-v{FORMAT_VERSION}-{table_path.stat().st_size}.npz"
        cached_index = _load_index(cache_path)
        if cached_index is not None:
            return cached_index

        say("Indexing METEOR's paraphrases. This is done once.")
        index = _build_index(table_path)
    except (OSError, EOFError, zlib.error) as error:
        raise RewardError(
            f"Cannot read METEOR's paraphrases in {table_path} ({error}). Install pycocoevalcap again."
        ) from error

    _save_index(index, cache_path)
    return index


def _load_index(path: Path) -> Paraphrases | None:
    """Returns the saved index, or None if it is missing or damaged, which the zip file's checksums detect."""
    try:
        with np.load(path) as arrays:
            return Paraphrases(keys=arrays["keys"], starts=arrays["starts"], partners=arrays["partners"])
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return None


def _save_index(index: Paraphrases, path: Path) -> None:
    content = io.BytesIO()
    np.savez(content, keys=index.keys, starts=index.starts, partners=index.partners)
    try:
        write_atomically(path, content.getvalue())
    except StorageError as error:
        say(f"The index cannot be kept, so every start builds it again. Set CAPCRITIC_CACHE to a folder. {error}")


def _build_index(table_path: Path) -> Paraphrases:
    pair_hashes = _hash_file_lines(table_path).reshape(-1, _LINES_PER_ENTRY)[:, 1:].ravel()
    keys, pair_ids = np.unique(pair_hashes, return_inverse=True)
    phrase_ids, paraphrase_ids = pair_ids.astype(np.int32).reshape(-1, 2).T

    paraphrase_counts = np.bincount(phrase_ids, minlength=len(keys))
    starts = np.append(0, paraphrase_counts.cumsum()).astype(np.int32)
    partners = paraphrase_ids[phrase_ids.argsort(kind="stable")]
    return Paraphrases(keys, starts, partners)


def _hash_file_lines(path: Path) -> NDArray[np.uint64]:
    """Returns the hash of each line of a gzip file."""
    chunk_hashes = []
    with gzip.open(path) as file:
        while True:
            chunk = file.read(_READ_CHUNK_BYTES) + file.readline()  # A chunk ends at the end of a line.
            if not chunk:
                break
            hashes = np.empty(chunk.count(b"\n"), np.uint64)
            _hash_lines(np.frombuffer(chunk, np.uint8), hashes)
            chunk_hashes.append(hashes)
    return np.concatenate(chunk_hashes)


@kernel
def _hash_lines(text: NDArray[np.uint8], hashes: NDArray[np.uint64]) -> int:
    """Fills `hashes` with the FNV-1a hash of each line, and returns the number of lines."""
    line = 0
    line_hash = FNV_OFFSET_BASIS
    for byte in text:
        if byte == _NEWLINE:
            hashes[line] = line_hash
            line_hash = FNV_OFFSET_BASIS
            line += 1
        else:
            line_hash = (line_hash ^ np.uint64(byte)) * FNV_PRIME
    return line


@kernel
def _hash_phrases(text: NDArray[np.uint8], hashes: NDArray[np.uint64]) -> int:
    """Fills `hashes[word, length - 1]` for every phrase within a line, and returns the number of words."""
    word = 0
    for start in range(len(text)):
        starts_word = start == 0 or text[start - 1] == _SPACE or text[start - 1] == _NEWLINE
        if not starts_word:
            continue

        length = 0
        phrase_hash = FNV_OFFSET_BASIS
        for position in range(start, len(text)):
            byte = text[position]
            if byte in (_SPACE, _NEWLINE):
                hashes[word, length] = phrase_hash
                length += 1
                if byte == _NEWLINE or length == MAX_PHRASE_WORDS:
                    break
            phrase_hash = (phrase_hash ^ np.uint64(byte)) * FNV_PRIME
        word += 1
    return word
