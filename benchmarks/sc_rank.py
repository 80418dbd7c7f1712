"""SC-RANK against the CIDEr reward and against lambda 0, all from one XE model and for the same number of steps.

Usage: python -m benchmarks.sc_rank DATA FOLDER. The three runs go into FOLDER, and resume if it is run again.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.corpus import prepared_set
from benchmarks.scoring import RECIPE, Pairs, Scorer, hinge_scorer, hinge_with, load, reward_scorer, server_for
from capcritic.common.dataset import Split
from capcritic.common.tokenizer import spaced_tokens
from capcritic.reward_server.evaluation.bootstrap import difference, resampled
from capcritic.reward_server.evaluation.metrics import Measured
from capcritic.services.train.pipeline import predictions_path

SC_RANK, CONTROL = "sc-rank", "lambda-0"
OTHER_RUNS = {CONTROL: "rl.rl_weight=0", "cider": "rl.rewards={cider=1}"}
RETRIEVER = "intfloat/e5-small-v2"
RESAMPLES = 10_000


def retrieval_scorer(references: Mapping[str, Sequence[str]]) -> Scorer:
    """1 if a caption is nearest to its own image, which stands as the mean of its references' vectors."""
    encoder = hinge_with({"encoder": RETRIEVER})
    server, places = server_for(encoder), {image: at for at, image in enumerate(references)}

    def embed(captions: Sequence[str]) -> NDArray[np.float32]:
        return server.encode(encoder.models[0], [f"query: {spaced_tokens(caption)}" for caption in captions])[:, 0]

    vectors = embed([caption for captions in references.values() for caption in captions])
    center, starts = vectors.mean(0), np.cumsum([0, *map(len, references.values())])[:-1]
    images = unit(np.add.reduceat(unit(vectors - center), starts))

    def found(pairs: Pairs) -> NDArray[np.float64]:
        nearest = ((embed([caption for _, caption in pairs]) - center) @ images.T).argmax(1)
        return (nearest == [places[image] for image, _ in pairs]).astype(np.float64)

    return found


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def mean_of(scores: NDArray[np.float64]) -> Measured:
    return Measured(np.column_stack([scores, np.ones(len(scores))]), lambda rows: rows[:, 0] / rows[:, 1])


def predictions(run: Path, split: Split, model: str) -> Pairs:
    return [
        (str(row["image_id"]), row["caption"]) for row in json.loads(predictions_path(run, split, model).read_bytes())
    ]


def main() -> None:
    path, folder = map(Path, sys.argv[1:])
    command = [sys.executable, "-m", "capcritic", "train", str(path), "--out"]
    subprocess.run([*command, folder / SC_RANK, "--recipe", RECIPE], check=True)
    for name, setting in OTHER_RUNS.items():
        subprocess.run(
            [*command, folder / name, "--from", folder / SC_RANK / "models/xe", "--set", setting], check=True
        )

    recipe, data = load(path)
    server = server_for(hinge := hinge_with(recipe.reward_tables.get("hinge", {})))
    for split in (split for split in data.photos if split != "train"):
        references = data.references(split)
        scorers = {
            "hinge": hinge_scorer(hinge, server, data, split, {}),
            "CIDEr": reward_scorer("cider", prepared_set(references)),
            "self-retrieval": retrieval_scorer(references),
        }
        systems = {"xe": predictions(folder / SC_RANK, split, "xe")}
        systems |= {name: predictions(folder / name, split, "rl") for name in (*OTHER_RUNS, SC_RANK)}
        print(f"\n{split}, {len(references):,} images. In brackets: the difference from {CONTROL}, as a 95% interval")
        for title, scorer in scorers.items():
            scores = {name: mean_of(scorer(pairs)) for name, pairs in systems.items()}
            for name, measured in scores.items():
                control, own = resampled([scores[CONTROL], measured], RESAMPLES, seed=0)
                gap = difference(scores[CONTROL], measured, own - control)
                print(f"{title:15}{name:9}{gap.b:8.4f}  [{gap.interval[0]:+.4f}, {gap.interval[1]:+.4f}]")


if __name__ == "__main__":
    main()
