"""One table of how well every reward agrees with people. The first run takes about an hour of a core, and resumes.

Usage: python -m benchmarks.judgments [DATA], where DATA has the folders `judgments` and `flickr8k`.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.judgments.batches import DATA, KEPT_ROWS, batch_for
from benchmarks.judgments.kept_rows import KeptRows
from benchmarks.judgments.sets import Judged, Numbers, flickr8k_experts, halved_sets, pairs, read_lines
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards.registry import BUILT_IN

REWARDS = ("bleu_4", "rouge_l", "chrf", "cider", "hinge", "soft_match", "entailment", "critic", "image_match")
_BY_KIND = ("cider", "soft_match", "entailment", "critic")
MIX = {"critic": 1.0, "image_match": 1.0}


def scores_on(judged: Judged, models: Models, names: Sequence[str] = REWARDS) -> dict[str, Numbers]:
    """By each reward that the set has the photos for, or that needs none."""
    batch = batch_for(judged.cases, models)
    rewards = {name: BUILT_IN[name] for name in names if batch.photos or "photo" not in BUILT_IN[name].needs}
    batch = replace(batch, data=batch.data.prepared(rewards, models))
    scores = {name: np.asarray(each.score(batch, state)) for name, (each, state) in batch.data.rewards.items()}
    if MIX.keys() <= scores.keys():
        scores[" + ".join(MIX)] = np.sum([weight * scores[name] for name, weight in MIX.items()], axis=0)
    return scores


def cell(judged: Judged, scores: Numbers | None) -> str:
    return (
        "" if scores is None else "{:.1f} ({:.1f}, {:.1f})".format(judged.agreement(scores), *judged.interval(scores))
    )


def print_kinds(title: str, judged: Judged, scores: Mapping[str, Numbers]) -> None:
    shown, kinds = _BY_KIND, np.array(judged.kinds)
    print(f"\n| {title}: pairs right | of | {' | '.join(shown)} |\n|{'---|' * (len(shown) + 2)}")
    for kind in dict.fromkeys(judged.kinds):
        right = ((scores[name][::2] > scores[name][1::2])[kinds == kind].sum() for name in shown)
        print(f"| {kind} | {(kinds == kind).sum()} | {' | '.join(map(str, right))} |")


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else DATA
    if not (folder / "judgments").is_dir():
        print(f"Skipped: agreement with people needs the folders judgments and flickr8k in {folder}.")
        return
    sets = halved_sets(folder / "judgments", "reported")
    sets["D-FOIL"] = pairs(read_lines(folder / "judgments" / "d-foil.jsonl"))
    sets["experts"] = flickr8k_experts(folder / "flickr8k")
    probe = pairs(read_lines(folder / "judgments" / "long-probe.jsonl"))
    models = KeptRows([BUILT_IN[name] for name in REWARDS], KEPT_ROWS)
    scores = {name: scores_on(judged, models) for name, judged in sets.items()}

    print(f"| reward | {' | '.join(sets)} |\n|{'---|' * (len(sets) + 1)}")
    for reward in scores["experts"]:
        print(f"| `{reward}` | {' | '.join(cell(judged, scores[name].get(reward)) for name, judged in sets.items())} |")
    print("\nPairs or rated captions:", ", ".join(f"{name} {len(judged.images):,}" for name, judged in sets.items()))
    gain = scores["CxC"]["critic"], scores["CxC"]["cider"]
    print("critic's lead over cider on CxC, paired: {:.1f} to {:.1f}".format(*sets["CxC"].interval(*gain)))
    print_kinds("padded", sets["padded"], scores["padded"])
    print_kinds("spoiled", sets["spoiled"], scores["spoiled"])
    print_kinds("long-probe", probe, scores_on(probe, models, _BY_KIND))


if __name__ == "__main__":
    main()
