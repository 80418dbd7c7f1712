"""One table of how well every reward agrees with people. The first run takes about an hour of a core, and resumes.

Usage: python -m benchmarks.judgments [DATA] [--precision P] [--rewards NAME ...], where DATA has the folders
`judgments` and `flickr8k`.
"""

from argparse import ArgumentParser
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.judgments.batches import DATA, KEPT_ROWS, batch_for
from benchmarks.judgments.kept_rows import KeptRows
from benchmarks.judgments.sets import Judged, Numbers, flickr8k_experts, halved_sets, pairs, read_lines
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.settings import with_settings
from capcritic.reward_server.scoring.prepared_set import prepare_set

REWARDS = ("bleu_4", "rouge_l", "chrf", "cider", "hinge", "soft_match", "entailment", "critic", "image_match")
_BY_KIND = ("cider", "soft_match", "entailment", "critic")
MIX = {"critic": 1.0, "image_match": 1.0}


def scores_on(judged: Judged, models: Models, asked: Mapping[str, Reward]) -> dict[str, Numbers]:
    """By each reward that the set has the photos for, or that needs none."""
    batch = batch_for(judged.cases, models)
    rewards = {name: each for name, each in asked.items() if batch.photos or "photo" not in each.needs}
    prepared = prepare_set(batch.data, rewards, models)
    scores = {name: calls.score(reward, batch, state).values for name, (reward, state) in prepared.rewards.items()}
    if MIX.keys() <= scores.keys():
        scores[" + ".join(MIX)] = np.sum([weight * scores[name] for name, weight in MIX.items()], axis=0)
    return scores


def cell(judged: Judged, scores: Numbers | None) -> str:
    return (
        "" if scores is None else "{:.1f} ({:.1f}, {:.1f})".format(judged.agreement(scores), *judged.interval(scores))
    )


def print_kinds(title: str, judged: Judged, scores: Mapping[str, Numbers]) -> None:
    shown, kinds = [name for name in _BY_KIND if name in scores], np.array(judged.kinds)
    print(f"\n| {title}: pairs right | of | {' | '.join(shown)} |\n|{'---|' * (len(shown) + 2)}")
    for kind in dict.fromkeys(judged.kinds):
        right = ((scores[name][::2] > scores[name][1::2])[kinds == kind].sum() for name in shown)
        print(f"| {kind} | {(kinds == kind).sum()} | {' | '.join(map(str, right))} |")


def main() -> None:
    parser = ArgumentParser()
    parser.add_argument("data", nargs="?", type=Path, default=DATA)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rewards", nargs="+", default=REWARDS)
    given = parser.parse_args()
    folder, rewards = given.data, {name: BUILT_IN[name] for name in given.rewards}
    rewards |= {
        name: with_settings(each, {"precision": given.precision}, name) for name, each in rewards.items() if each.models
    }
    if not (folder / "judgments").is_dir():
        print(f"Skipped: agreement with people needs the folders judgments and flickr8k in {folder}.")
        return
    sets = halved_sets(folder / "judgments", "reported")
    sets["D-FOIL"] = pairs(read_lines(folder / "judgments" / "d-foil.jsonl"))
    sets["experts"] = flickr8k_experts(folder / "flickr8k")
    probe = pairs(read_lines(folder / "judgments" / "long-probe.jsonl"))
    models = KeptRows([*rewards.values()], KEPT_ROWS)
    scores = {name: scores_on(judged, models, rewards) for name, judged in sets.items()}

    print(f"| reward | {' | '.join(sets)} |\n|{'---|' * (len(sets) + 1)}")
    for reward in scores["experts"]:
        print(f"| `{reward}` | {' | '.join(cell(judged, scores[name].get(reward)) for name, judged in sets.items())} |")
    print("\nPairs or rated captions:", ", ".join(f"{name} {len(judged.images):,}" for name, judged in sets.items()))
    if {"critic", "cider"} <= rewards.keys():
        gain = scores["CxC"]["critic"], scores["CxC"]["cider"]
        print("critic's lead over cider on CxC, paired: {:.1f} to {:.1f}".format(*sets["CxC"].interval(*gain)))
    print_kinds("padded", sets["padded"], scores["padded"])
    print_kinds("spoiled", sets["spoiled"], scores["spoiled"])
    print_kinds(
        "long-probe", probe, scores_on(probe, models, {name: rewards[name] for name in _BY_KIND if name in rewards})
    )


if __name__ == "__main__":
    main()
