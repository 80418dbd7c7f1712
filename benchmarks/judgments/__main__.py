"""Prints a table of how well each reward agrees with human judgments.

The first run takes about an hour on one core. The models' outputs are cached on disk, so a stopped run resumes.

Usage: python -m benchmarks.judgments [DATA] [--precision P] [--rewards NAME ...], where DATA has the folders
`judgments` and `flickr8k`.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.judgments.batches import DEFAULT_DATA_FOLDER, make_batch
from benchmarks.judgments.cached_models import CACHE_FILE, DiskCachedModels
from benchmarks.judgments.sets import (
    JudgmentSet,
    ScoreArray,
    load_flickr8k_experts,
    load_large_sets,
    make_pair_set,
    read_jsonl,
)
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.settings import with_settings
from capcritic.reward_server.scoring.prepared_set import prepare_set

DEFAULT_REWARDS = ("bleu_4", "rouge_l", "chrf", "cider", "hinge", "soft_match", "entailment", "critic", "image_match")
# These rewards also get tables that break their results down by the kind of pair.
BREAKDOWN_REWARDS = ("cider", "soft_match", "entailment", "critic")
# The weighted sum of these rewards gets a row of its own.
MIX_WEIGHTS = {"critic": 1.0, "image_match": 1.0}

ScoresByReward = Mapping[str, ScoreArray]


def score_set(judgments: JudgmentSet, rewards: Mapping[str, Reward], models: Models) -> ScoresByReward:
    """Returns each reward's scores for the set's cases. Rewards that need photos are skipped if the set has none."""
    batch = make_batch(judgments.cases, models)
    usable_rewards = {name: reward for name, reward in rewards.items() if batch.photos or "photo" not in reward.needs}

    scores = {}
    for name, (reward, state) in prepare_set(batch.data, usable_rewards, models).rewards.items():
        scores[name] = calls.score(reward, batch, state).values

    if all(name in scores for name in MIX_WEIGHTS):
        weighted_scores = [weight * scores[name] for name, weight in MIX_WEIGHTS.items()]
        scores[" + ".join(MIX_WEIGHTS)] = np.sum(weighted_scores, axis=0)
    return scores


def print_row(cells: Sequence[object]) -> None:
    """Prints one row of a Markdown table."""
    print(f"| {' | '.join(str(cell) for cell in cells)} |")


def print_header(headings: Sequence[str]) -> None:
    """Prints the header of a Markdown table."""
    print_row(headings)
    print("|" + "---|" * len(headings))


def format_agreement(judgments: JudgmentSet, scores: ScoreArray | None) -> str:
    """Returns the agreement and its confidence interval, or an empty cell if the reward did not score the set."""
    if scores is None:
        return ""
    low, high = judgments.confidence_interval(scores)
    return f"{judgments.agreement(scores):.1f} ({low:.1f}, {high:.1f})"


def print_agreement_table(sets: Mapping[str, JudgmentSet], scores: Mapping[str, ScoresByReward]) -> None:
    """Prints the main table, with a row for each reward and a column for each set."""
    print_header(["reward", *sets])
    # The experts' set has photos, so every reward scored it.
    for reward in scores["experts"]:
        cells = [format_agreement(judgments, scores[name].get(reward)) for name, judgments in sets.items()]
        print_row([f"`{reward}`", *cells])

    sizes = [f"{name} {len(judgments.image_ids):,}" for name, judgments in sets.items()]
    print("\nPairs or rated captions:", ", ".join(sizes))


def print_breakdown(title: str, judgments: JudgmentSet, scores: ScoresByReward) -> None:
    """Prints how many pairs of each kind every reward ranks correctly."""
    rewards = [name for name in BREAKDOWN_REWARDS if name in scores]
    kinds = np.array(judgments.kinds)

    print()
    print_header([f"{title}: pairs right", "of", *rewards])
    for kind in dict.fromkeys(judgments.kinds):
        is_of_kind = kinds == kind
        correct_counts = []
        for reward in rewards:
            is_correct = scores[reward][::2] > scores[reward][1::2]
            correct_counts.append(is_correct[is_of_kind].sum())
        print_row([kind, is_of_kind.sum(), *correct_counts])


def parse_arguments() -> Namespace:
    parser = ArgumentParser()
    parser.add_argument("data", nargs="?", type=Path, default=DEFAULT_DATA_FOLDER)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rewards", nargs="+", default=DEFAULT_REWARDS)
    return parser.parse_args()


def load_rewards(names: Sequence[str], precision: str) -> dict[str, Reward]:
    """Returns the built-in rewards with these names. Those that use a model run it at `precision`."""
    rewards = {}
    for name in names:
        reward = BUILT_IN[name]
        rewards[name] = with_settings(reward, {"precision": precision}, name) if reward.models else reward
    return rewards


def main() -> None:
    arguments = parse_arguments()
    rewards = load_rewards(arguments.rewards, arguments.precision)
    judgments_folder = arguments.data / "judgments"
    if not judgments_folder.is_dir():
        print(f"Skipped: agreement with people needs the folders judgments and flickr8k in {arguments.data}.")
        return

    sets = load_large_sets(judgments_folder, "reported")
    sets["D-FOIL"] = make_pair_set(read_jsonl(judgments_folder / "d-foil.jsonl"))
    sets["experts"] = load_flickr8k_experts(arguments.data / "flickr8k")
    long_probe = make_pair_set(read_jsonl(judgments_folder / "long-probe.jsonl"))

    models = DiskCachedModels(list(rewards.values()), CACHE_FILE)
    scores = {name: score_set(judgments, rewards, models) for name, judgments in sets.items()}

    print_agreement_table(sets, scores)
    if "critic" in rewards and "cider" in rewards:
        low, high = sets["CxC"].confidence_interval(scores["CxC"]["critic"], baseline_scores=scores["CxC"]["cider"])
        print(f"critic's lead over cider on CxC, paired: {low:.1f} to {high:.1f}")

    print_breakdown("padded", sets["padded"], scores["padded"])
    print_breakdown("spoiled", sets["spoiled"], scores["spoiled"])
    breakdown_rewards = {name: rewards[name] for name in BREAKDOWN_REWARDS if name in rewards}
    print_breakdown("long-probe", long_probe, score_set(long_probe, breakdown_rewards, models))


if __name__ == "__main__":
    main()
