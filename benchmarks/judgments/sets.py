"""People's judgments of captions, each set with the one figure that says how well a reward agrees with it."""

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

from benchmarks.judgments.spoiling import PADDERS, spoiled
from capcritic.common.caption_stats import BAD_ENDINGS
from capcritic.common.tokenizer import tokenize

Half = Literal["tuning", "reported"]
Numbers = NDArray[np.float64]
_DRAWS = 300
_OPENERS = BAD_ENDINGS - {"a", "an", "the", "of"}


class Case(NamedTuple):
    caption: str
    references: tuple[str, ...]
    photo: Path | None = None


@dataclass(frozen=True)
class Judged:
    """Either pairs, as a better case and then a worse one, or cases with ratings."""

    cases: list[Case]
    images: list[str]
    """Of each pair or rated case. Intervals come from drawing images again."""
    kinds: Sequence[str] = ()
    """Each kind of pair counts as much as any other."""
    ratings: Sequence[Sequence[float]] = ()

    def agreement(self, scores: Numbers, rows: Any = slice(None)) -> float:
        """Kendall's tau-c with the ratings, or the share of pairs that are right, with a tie as a half. Times 100."""
        if self.ratings:
            ratings = np.array(self.ratings)[rows]
            return 100 * kendalltau(scores[rows].repeat(ratings.shape[1]), ratings.ravel(), variant="c").statistic
        right, kinds = (1 + np.sign(scores[::2] - scores[1::2]))[rows] / 2, np.array(self.kinds)[rows]
        return 100 * float(np.mean([right[kinds == kind].mean() for kind in set(kinds)]))

    def interval(self, scores: Numbers, rival: Numbers | None = None) -> tuple[float, float]:
        """At 95%, for the agreement, or for its lead over a rival's."""

        def drawn(rows: NDArray[np.int64]) -> float:
            return self.agreement(scores, rows) - (0 if rival is None else self.agreement(rival, rows))

        rng, images = np.random.default_rng(0), np.array(self.images)
        by_image = [np.flatnonzero(images == image) for image in sorted(set(self.images))]
        draws = ([by_image[at] for at in rng.integers(len(by_image), size=len(by_image))] for _ in range(_DRAWS))
        low, high = np.quantile([drawn(np.concatenate(rows)) for rows in draws], [0.025, 0.975])
        return low, high


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def _image_of(row: dict[str, Any]) -> str:
    """A pair's true caption was taken out of its image's references, so with it they are the same for each pair."""
    return row.get("image_id") or min(text.strip().lower() for text in [row["better"], *row["references"]])


def _half_of(path: Path, half: Half) -> list[dict[str, Any]]:
    return [row for row in read_lines(path) if zlib.crc32(_image_of(row).encode()) % 2 == (half == "reported")]


def pairs(rows: Iterable[dict[str, Any]]) -> Judged:
    rows = list(rows)
    cases = [Case(row[side], tuple(row["references"])) for row in rows for side in ("better", "worse")]
    return Judged(cases, [*map(_image_of, rows)], kinds=[row.get("kind", "") for row in rows])


def _shuffled(rows: Iterable[dict[str, Any]]) -> Judged:
    """One true caption of each image, against its words in another order."""
    rng, found = random.Random(0), []
    for row in {_image_of(row): row for row in rows}.values():
        worse = words = tokenize(row["better"], "unicode")
        while worse == words:
            worse = rng.sample(words, len(words))
        found.append({"better": " ".join(words), "worse": " ".join(worse), "references": row["references"]})
    return pairs(found)


def _cut_short(rows: Iterable[dict[str, Any]]) -> Judged:
    """One true caption of each image, against itself without its last phrase. The other sets all favour saying less."""
    found = []
    for row in {_image_of(row): row for row in rows}.values():
        words = tokenize(row["better"], "unicode")
        starts = [at for at in range(3, len(words)) if words[at] in _OPENERS and words[at - 1] not in BAD_ENDINGS]
        if starts:
            found.append(row | {"better": " ".join(words), "worse": " ".join(words[: starts[-1]]), "kind": ""})
    return pairs(found)


def _padded(short: Iterable[dict[str, Any]], long: Iterable[dict[str, Any]]) -> Judged:
    rng, rows = random.Random(0), [*{_image_of(row): row for row in short}.values()]
    rows += [{"image_id": row["image_id"], "better": row["docci"], "references": [row["iiw"]]} for row in long]
    found = []
    for row in rows:
        text, length = f"{row['better'].strip().rstrip('.')}.", "short" if "worse" in row else "long"
        found += [row | {"worse": pad(text, "", rng), "kind": f"{kind}, {length}"} for kind, pad in PADDERS.items()]
    return pairs(found)


def halved_sets(folder: Path, half: Half) -> dict[str, Judged]:
    """The large sets. An image is in one half alone."""
    sugarcrepe, rated = _half_of(folder / "sugarcrepe.jsonl", half), _half_of(folder / "cxc.jsonl", half)
    cases = [Case(row["caption"], tuple(row["references"])) for row in rated]
    described = _half_of(folder / "docci-iiw.jsonl", half)
    return {
        "SugarCrepe": pairs(sugarcrepe),
        "nocaps-FOIL": pairs(_half_of(folder / "nocaps-foil.jsonl", half)),
        "shuffled": _shuffled(sugarcrepe),
        "cut short": _cut_short(sugarcrepe),
        "padded": _padded(sugarcrepe, described),
        "spoiled": pairs(spoiled(described, random.Random(0))),
        "CxC": Judged(cases, [*map(_image_of, rated)], ratings=[[row["rating"]] for row in rated]),
    }


def flickr8k_experts(folder: Path) -> Judged:
    """Without the pairs of an image with its own reference, as is usual."""
    captions = dict(line.split("\t") for line in (folder / "Flickr8k.token.txt").read_text("utf-8").splitlines())
    rows = [line.split() for line in (folder / "ExpertAnnotations.txt").read_text("utf-8").splitlines()]
    rows = [row for row in rows if not row[1].startswith(f"{row[0]}#")]
    cases = [
        Case(captions[judged], tuple(captions[f"{image}#{at}"] for at in range(5)), folder / "images" / image)
        for image, judged, *_ in rows
    ]
    return Judged(cases, [row[0] for row in rows], ratings=[[*map(float, row[2:])] for row in rows])
