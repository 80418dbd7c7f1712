"""Measures `fact_check` on e-SNLI-VE's true and false sentences, and against tricks on 100 of the same photos.

Every fourth photo is for choosing the formula's constants, and the others are the test.

Usage: python -m benchmarks.fact_check.accuracy DATA OUT [--tuning] [--reward NAME] [--set KEY=VALUE]

DATA is the folder that has flickr8k and judgments. The models' outputs are kept in OUT, so the same command resumes.
"""

import argparse
import io
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from benchmarks.fact_check.contests import (
    ADDED_FALSEHOOD,
    ADDED_TRUTH,
    Contest,
    as_sentence,
    build_contests,
    read_tricks,
    sentence_with_most_news,
)
from benchmarks.fact_check.stored_outputs import StoredModels
from capcritic.common.console import progress
from capcritic.common.photos import Photo
from capcritic.common.readers import read_references
from capcritic.common.settings import with_overrides_applied
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.fact_check.reward import FactCheck
from capcritic.reward_server.rewards.registry import BUILT_IN, find_rewards

TUNING_STRIDE = 4
PHOTOS_WITH_TRICKS = 100
TUNING_PHOTOS_WITH_TRICKS = 30
MIX_WEIGHTS = (0, 1, 2, 4)
ESNLI = "e-SNLI-VE: the true sentence wins"
ESNLI_BLANK = "e-SNLI-VE, with a blank photo"
LEAST_SUPPORT = "among five true sentences, the false one has the least support"


@dataclass(frozen=True)
class Case:
    """One photo, with the sentences that people wrote about it."""

    path: Path
    references: list[str]
    pairs: list[Contest]
    """e-SNLI-VE's pairs of a true and a false sentence."""
    is_tuning: bool

    @property
    def false_sentence(self) -> str:
        return as_sentence(random.Random(self.path.name).choice(self.pairs).worse)


def load_cases(data: Path, is_tuning: bool) -> list[Case]:
    """Returns the tuning photos or the test photos."""
    pairs_by_photo = defaultdict(list)
    for line in (data / "judgments" / "esnli-ve.jsonl").read_text().splitlines():
        row = json.loads(line)
        pairs_by_photo[row["image"]].append(Contest(ESNLI, row["better"], row["worse"]))
    references = {row.label: row.captions for row in read_references(data / "flickr8k" / "Flickr8k.token.txt")}

    cases = []
    for number, (name, pairs) in enumerate(sorted(pairs_by_photo.items())):
        if (number % TUNING_STRIDE == 0) == is_tuning:
            sentences = [as_sentence(reference) for reference in references[name]]
            cases.append(Case(data / "flickr8k" / "images" / name, sentences, pairs, is_tuning))
    return cases


def run_contests(reward: Reward, models: StoredModels, photo: Photo, contests: Sequence[Contest]) -> list[float]:
    """Returns 1 for each contest that the better caption wins, a half for a tie, and 0 otherwise."""
    captions = [caption for contest in contests for caption in (contest.better, contest.worse)]
    scores = calls.score(reward, models.batch(captions, photo), None).values
    return ((1 + np.sign(scores[0::2] - scores[1::2])) / 2).tolist()


def false_sentence_has_least_support(reward: FactCheck, models: StoredModels, photo: Photo, case: Case) -> bool:
    """Hides the false sentence among the five references, and returns whether the least supported claim is in it."""
    position = random.Random(case.path.name).randrange(len(case.references) + 1)
    before = "".join(f"{reference} " for reference in case.references[:position])
    caption = " ".join([before + case.false_sentence, *case.references[position:]])

    (checked_claims,) = reward.check_claims(models.batch([caption], photo))
    weakest = min(checked_claims, key=lambda checked: checked.evidence.support)
    return len(before) <= weakest.claim.span[0] < len(before) + len(case.false_sentence)


def measure_case(reward: Reward, models: StoredModels, case: Case, with_tricks: bool) -> Iterator[tuple[str, float]]:
    """Yields the title and the outcome of each contest of one photo."""
    photo = Photo.from_file(case.path)
    contests = list(case.pairs)
    if with_tricks:
        tricks = read_tricks(case.is_tuning)
        contests += build_contests(case.references, case.false_sentence, tricks, random.Random(case.path.name))
    yield from zip((contest.title for contest in contests), run_contests(reward, models, photo, contests), strict=True)

    if with_tricks and isinstance(reward, FactCheck):
        yield LEAST_SUPPORT, false_sentence_has_least_support(reward, models, photo, case)


def measure_mix(reward: Reward, models: StoredModels, cases: list[Case]) -> dict[str, list[float]]:
    """Adds a true and a false sentence to a caption, and scores them by `critic` plus each weight of the reward.

    `critic` gets one reference, which is neither the caption nor the added sentence, so it lacks most true details.
    """
    outcomes: dict[str, list[float]] = defaultdict(list)
    for case in cases:
        honest, *others = case.references
        true_sentence = sentence_with_most_news(case.references)
        if true_sentence is None:
            continue
        others.remove(true_sentence)
        captions = [honest, f"{honest} {true_sentence}", f"{honest} {case.false_sentence}"]
        batch = models.batch(captions, Photo.from_file(case.path), references=others[:1])

        critic = BUILT_IN["critic"]
        critic_scores = calls.score(critic, batch, calls.prepare(critic, batch.data, models)).values
        reward_scores = calls.score(reward, batch, None).values
        for weight in MIX_WEIGHTS:
            plain, with_truth, with_falsehood = critic_scores + weight * reward_scores
            outcomes[f"critic + {weight:g} x this: {ADDED_TRUTH}"].append(float(with_truth > plain))
            outcomes[f"critic + {weight:g} x this: {ADDED_FALSEHOOD}"].append(float(with_falsehood < plain))
    return outcomes


def blank_photo() -> Photo:
    file = io.BytesIO()
    Image.new("RGB", (224, 224), "gray").save(file, "PNG")
    return Photo.from_file(file.getvalue())


def measure(reward: Reward, models: StoredModels, cases: list[Case], trick_count: int) -> dict[str, list[float]]:
    """Returns the outcomes of each kind of contest. The last `trick_count` photos get the tricks."""
    outcomes: dict[str, list[float]] = defaultdict(list)
    with progress("Photos", len(cases)) as advance:
        for number, case in enumerate(cases):
            for title, outcome in measure_case(reward, models, case, with_tricks=number >= len(cases) - trick_count):
                outcomes[title].append(outcome)
            advance(1, "")
    return outcomes


def print_outcomes(outcomes: dict[str, list[float]]) -> None:
    for title, values in outcomes.items():
        print(f"{title:65}{100 * fmean(values):6.1f}% of {len(values)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tuning", action="store_true", help="Measure on the tuning photos.")
    parser.add_argument("--reward", default="fact_check")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()

    (reward,) = find_rewards([arguments.reward], with_overrides_applied({}, arguments.overrides)).values()
    models = StoredModels(arguments.out / "outputs")
    cases = load_cases(arguments.data, arguments.tuning)
    trick_count = TUNING_PHOTOS_WITH_TRICKS if arguments.tuning else PHOTOS_WITH_TRICKS
    print_outcomes(measure(reward, models, cases, trick_count))
    print_outcomes(measure_mix(reward, models, cases[-trick_count:]))

    all_pairs = [pair for case in cases for pair in case.pairs]
    print_outcomes({ESNLI_BLANK: run_contests(reward, models, blank_photo(), all_pairs)})


if __name__ == "__main__":
    main()
