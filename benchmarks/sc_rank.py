"""Measures what the `sc-rank-cpu` recipe gains, against training on CIDEr-D and against more XE (lambda 0).

All three runs start from one XE model and take the same number of steps. Each is scored on the hinge reward, on CIDEr
and on self-retrieval. A run that was stopped resumes.

Usage: python -m benchmarks.sc_rank DATA FOLDER, or `make bench-sc-rank DATA=path/to/flickr8k`.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.corpus import prepare_reference_set
from benchmarks.scoring import (
    RECIPE,
    Pairs,
    PairScorer,
    hinge_scorer,
    load_recipe_and_data,
    make_hinge_reward,
    make_model_server,
    reward_scorer,
)
from capcritic.common.dataset import Split
from capcritic.common.tokenizer import spaced_tokens
from capcritic.reward_server.evaluation.bootstrap import bootstrap_scores, paired_bootstrap_test
from capcritic.reward_server.evaluation.metrics import mean_measurement
from capcritic.services.train.pipeline import predictions_path

SC_RANK_RUN = "sc-rank"
CONTROL_RUN = "lambda-0"
# Maps each baseline run to the one setting in which it differs from the recipe.
BASELINE_RUNS = {CONTROL_RUN: "rl.rl_weight=0", "cider": "rl.rewards={cider=1}"}
# No reward uses this encoder, so no run has been trained to please it.
RETRIEVAL_ENCODER = "intfloat/e5-small-v2"
RESAMPLES = 10_000


def self_retrieval_scorer(references: Mapping[str, Sequence[str]]) -> PairScorer:
    """Returns a scorer that gives a caption 1 if its own image is the nearest of all, and otherwise 0.

    An image is represented by the mean of its references' vectors.
    """
    hinge = make_hinge_reward({"encoder": RETRIEVAL_ENCODER})
    server = make_model_server(hinge)
    image_indices = {image_id: index for index, image_id in enumerate(references)}

    def embed(captions: Sequence[str]) -> NDArray[np.float32]:
        queries = [f"query: {spaced_tokens(caption)}" for caption in captions]
        return server.encode(hinge.models[0], queries)[:, 0]

    all_references: list[str] = []
    image_starts = []
    for captions in references.values():
        image_starts.append(len(all_references))
        all_references += captions

    reference_vectors = embed(all_references)
    center = reference_vectors.mean(0)
    image_vectors = normalize(np.add.reduceat(normalize(reference_vectors - center), image_starts))

    def score_retrieval(pairs: Pairs) -> NDArray[np.float64]:
        caption_vectors = embed([caption for _, caption in pairs]) - center
        nearest_images = (caption_vectors @ image_vectors.T).argmax(1)
        true_images = [image_indices[image_id] for image_id, _ in pairs]
        return (nearest_images == true_images).astype(np.float64)

    return score_retrieval


def normalize(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the vectors scaled to length 1."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def read_predictions(run: Path, split: Split, stage: str) -> Pairs:
    """Returns the image ids and captions that one stage of a run wrote for a split."""
    predictions = json.loads(predictions_path(run, split, stage).read_bytes())
    return [(str(prediction["image_id"]), prediction["caption"]) for prediction in predictions]


def train_runs(data_path: Path, folder: Path) -> None:
    """Trains the whole recipe, and then each baseline from the recipe's XE model."""
    train = [sys.executable, "-m", "capcritic", "train", str(data_path)]
    subprocess.run([*train, "--out", folder / SC_RANK_RUN, "--recipe", RECIPE], check=True)

    xe_model = folder / SC_RANK_RUN / "models/xe"
    for name, setting in BASELINE_RUNS.items():
        subprocess.run([*train, "--out", folder / name, "--from", xe_model, "--set", setting], check=True)


def print_metric(title: str, scorer: PairScorer, systems: Mapping[str, Pairs]) -> None:
    """Prints each system's mean score, with a paired bootstrap interval of its difference from the control."""
    scores = {name: mean_measurement(scorer(pairs)) for name, pairs in systems.items()}
    control = scores[CONTROL_RUN]
    for name, system in scores.items():
        control_resamples, system_resamples = bootstrap_scores([control, system], RESAMPLES, seed=0)
        gain = paired_bootstrap_test(control, system, system_resamples - control_resamples)
        low, high = gain.interval
        print(f"{title:15}{name:9}{gain.b:8.4f}  [{low:+.4f}, {high:+.4f}]")


def print_results(data_path: Path, folder: Path) -> None:
    """Scores the XE model and the three runs on every split but the training one, and prints the scores."""
    recipe, data = load_recipe_and_data(data_path)
    hinge = make_hinge_reward(recipe.reward_tables.get("hinge", {}))
    server = make_model_server(hinge)

    for split in data.photos:
        if split == "train":
            continue
        references = data.references(split)
        scorers = {
            "hinge": hinge_scorer(hinge, server, data, split, {}),
            "CIDEr": reward_scorer("cider", prepare_reference_set(references)),
            "self-retrieval": self_retrieval_scorer(references),
        }

        systems = {"xe": read_predictions(folder / SC_RANK_RUN, split, "xe")}
        for name in (*BASELINE_RUNS, SC_RANK_RUN):
            systems[name] = read_predictions(folder / name, split, "rl")

        legend = f"In brackets: the difference from {CONTROL_RUN}, as a 95% interval"
        print(f"\n{split}, {len(references):,} images. {legend}")
        for title, scorer in scorers.items():
            print_metric(title, scorer, systems)


def main() -> None:
    data_path = Path(sys.argv[1])
    folder = Path(sys.argv[2])
    train_runs(data_path, folder)
    print_results(data_path, folder)


if __name__ == "__main__":
    main()
