"""Loads the test sets of judged captions, and measures how well a reward's scores agree with each."""

import json
import random
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import kendalltau

from benchmarks.judgments.spoiling import PADDERS, make_spoiled_pairs
from capcritic.common.caption_stats import BAD_ENDINGS
from capcritic.common.tokenizer import tokenize

Half = Literal["tuning", "reported"]
ScoreArray = NDArray[np.float64]
Record = dict[str, Any]
"""One line of a JSON Lines file. A pair has the keys `better`, `worse` and `references`, and may have a `kind`."""

_BOOTSTRAP_RESAMPLES = 300
# The words that start a new phrase, such as "with" and "in".
_PHRASE_OPENERS = BAD_ENDINGS - {"a", "an", "the", "of"}
_MIN_WORDS_AFTER_CUTTING = 3
_FLICKR8K_REFERENCES_PER_IMAGE = 5


class Case(NamedTuple):
    """One caption to score."""

    caption: str
    references: tuple[str, ...]
    photo: Path | None = None


@dataclass(frozen=True)
class JudgmentSet:
    """A test set whose items are either pairs of a better and a worse caption, or single captions with ratings."""

    cases: list[Case]
    """The captions to score. In a set of pairs, each better case is followed by its worse one."""
    image_ids: list[str]
    """The image of each item. The bootstrap resamples images, since one image's items are not independent."""
    kinds: Sequence[str] = ()
    """The kind of each pair. Every kind counts equally, however many pairs it has."""
    ratings: Sequence[Sequence[float]] = ()
    """People's ratings of each case. A set of pairs has none."""

    def agreement(self, scores: ScoreArray, items: NDArray[np.int64] | slice = slice(None)) -> float:
        """Returns the agreement of the cases' scores with the judgments of the chosen items, times 100.

        For ratings it is Kendall's tau-c. For pairs it is the fraction ranked correctly, where a tie counts as half.
        """
        if self.ratings:
            ratings = np.array(self.ratings)[items]
            score_per_rating = scores[items].repeat(ratings.shape[1])
            return 100 * kendalltau(score_per_rating, ratings.ravel(), variant="c").statistic

        margins = scores[::2] - scores[1::2]
        credit = (1 + np.sign(margins[items])) / 2
        kinds = np.array(self.kinds)[items]
        accuracy_by_kind = [credit[kinds == kind].mean() for kind in set(kinds)]
        return 100 * float(np.mean(accuracy_by_kind))

    def confidence_interval(self, scores: ScoreArray, baseline_scores: ScoreArray | None = None) -> tuple[float, float]:
        """Returns the 95% bootstrap interval of the agreement, or of its lead over that of `baseline_scores`."""
        image_ids = np.array(self.image_ids)
        items_by_image = [np.flatnonzero(image_ids == image_id) for image_id in sorted(set(self.image_ids))]
        image_count = len(items_by_image)

        rng = np.random.default_rng(0)
        agreements = []
        for _ in range(_BOOTSTRAP_RESAMPLES):
            drawn_images = rng.integers(image_count, size=image_count)
            items = np.concatenate([items_by_image[image] for image in drawn_images])
            agreement = self.agreement(scores, items)
            if baseline_scores is not None:
                agreement -= self.agreement(baseline_scores, items)
            agreements.append(agreement)

        low, high = np.quantile(agreements, [0.025, 0.975])
        return low, high


def read_jsonl(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def make_pair_set(records: Sequence[Record]) -> JudgmentSet:
    """Returns the set of these pairs of a better and a worse caption."""
    cases = []
    for record in records:
        references = tuple(record["references"])
        cases.append(Case(record["better"], references))
        cases.append(Case(record["worse"], references))

    image_ids = [_image_id(record) for record in records]
    kinds = [record.get("kind", "") for record in records]
    return JudgmentSet(cases, image_ids, kinds=kinds)


def load_large_sets(folder: Path, half: Half) -> dict[str, JudgmentSet]:
    """Returns one half of each set that is large enough to be split. No image is in both halves."""
    sugarcrepe = _read_half(folder / "sugarcrepe.jsonl", half)
    long_descriptions = _read_half(folder / "docci-iiw.jsonl", half)
    return {
        "SugarCrepe": make_pair_set(sugarcrepe),
        "nocaps-FOIL": make_pair_set(_read_half(folder / "nocaps-foil.jsonl", half)),
        "shuffled": _make_shuffled_set(sugarcrepe),
        "cut short": _make_cut_short_set(sugarcrepe),
        "padded": _make_padded_set(sugarcrepe, long_descriptions),
        "spoiled": make_pair_set(make_spoiled_pairs(long_descriptions, random.Random(0))),
        "CxC": _make_rated_set(_read_half(folder / "cxc.jsonl", half)),
    }


def load_flickr8k_experts(folder: Path) -> JudgmentSet:
    """Returns Flickr8k's expert ratings. As is usual, it leaves out captions that are their own image's references."""
    caption_lines = (folder / "Flickr8k.token.txt").read_text("utf-8").splitlines()
    caption_by_id = dict(line.split("\t") for line in caption_lines)

    cases = []
    image_ids = []
    ratings = []
    for line in (folder / "ExpertAnnotations.txt").read_text("utf-8").splitlines():
        image, caption_id, *expert_ratings = line.split()
        if caption_id.startswith(f"{image}#"):
            continue
        references = tuple(caption_by_id[f"{image}#{number}"] for number in range(_FLICKR8K_REFERENCES_PER_IMAGE))
        cases.append(Case(caption_by_id[caption_id], references, folder / "images" / image))
        image_ids.append(image)
        ratings.append([float(rating) for rating in expert_ratings])
    return JudgmentSet(cases, image_ids, ratings=ratings)


def _image_id(record: Record) -> str:
    """Returns the record's image id, or else text that is the same for all pairs of its image."""
    if record.get("image_id"):
        return record["image_id"]
    # A pair's true caption was taken out of its image's references, so together they are the same for each pair.
    true_captions = [record["better"], *record["references"]]
    return min(caption.strip().lower() for caption in true_captions)


def _read_half(path: Path, half: Half) -> list[Record]:
    """Returns the records of one half. A checksum of its id decides which half an image is in."""
    parity = 1 if half == "reported" else 0
    return [record for record in read_jsonl(path) if zlib.crc32(_image_id(record).encode()) % 2 == parity]


def _one_record_per_image(records: Iterable[Record]) -> list[Record]:
    record_by_image = {_image_id(record): record for record in records}
    return list(record_by_image.values())


def _make_rated_set(records: Sequence[Record]) -> JudgmentSet:
    cases = [Case(record["caption"], tuple(record["references"])) for record in records]
    image_ids = [_image_id(record) for record in records]
    ratings = [[record["rating"]] for record in records]
    return JudgmentSet(cases, image_ids, ratings=ratings)


def _make_shuffled_set(records: Iterable[Record]) -> JudgmentSet:
    """Pairs one true caption of each image with its own words in another order."""
    rng = random.Random(0)
    pairs = []
    for record in _one_record_per_image(records):
        words = tokenize(record["better"], "unicode")
        shuffled_words = words
        while shuffled_words == words:
            shuffled_words = rng.sample(words, len(words))
        pairs.append({"better": " ".join(words), "worse": " ".join(shuffled_words), "references": record["references"]})
    return make_pair_set(pairs)


def _make_cut_short_set(records: Iterable[Record]) -> JudgmentSet:
    """Pairs one true caption of each image with itself without its last phrase.

    This set is a counterweight, since all the others favour a reward that prefers shorter captions.
    """
    pairs = []
    for record in _one_record_per_image(records):
        words = tokenize(record["better"], "unicode")
        cut = _last_phrase_start(words)
        if cut is not None:
            pairs.append(record | {"better": " ".join(words), "worse": " ".join(words[:cut]), "kind": ""})
    return make_pair_set(pairs)


def _last_phrase_start(words: Sequence[str]) -> int | None:
    """Returns the index of the last word that opens a phrase and has a well-formed caption before it, if any."""
    for index in reversed(range(_MIN_WORDS_AFTER_CUTTING, len(words))):
        if words[index] in _PHRASE_OPENERS and words[index - 1] not in BAD_ENDINGS:
            return index
    return None


def _make_padded_set(short_pairs: Iterable[Record], long_descriptions: Iterable[Record]) -> JudgmentSet:
    """Pairs short captions and long descriptions with themselves, padded in each of the ways in `PADDERS`."""
    long_records = [
        {"image_id": record["image_id"], "better": record["docci"], "references": [record["iiw"]]}
        for record in long_descriptions
    ]
    records_by_length = {"short": _one_record_per_image(short_pairs), "long": long_records}

    rng = random.Random(0)
    pairs = []
    for length, records in records_by_length.items():
        for record in records:
            text = record["better"].strip().rstrip(".") + "."
            for kind, pad in PADDERS.items():
                pairs.append(record | {"worse": pad(text, "", rng), "kind": f"{kind}, {length}"})
    return make_pair_set(pairs)
