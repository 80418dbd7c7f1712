"""SC-RANK against the CIDEr reward and against lambda 0, all from one XE model and for the same number of steps.

Usage: python -m benchmarks.sc_rank DATA FOLDER. The three runs go into FOLDER, and resume if it is run again.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from benchmarks.scoring import RECIPE, Pairs, Scorer, hinge_scorer, load, reward_scorer, server_for
from capcritic.common.dataset import Split
from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.common.tokenizer import TRAINING_TOKENIZER
from capcritic.embedder.sentences import SentenceSettings
from capcritic.reward_server.evaluation.bootstrap import differences
from capcritic.reward_server.evaluation.metrics import mean_of
from capcritic.reward_server.hinge.ranking import as_embedded
from capcritic.reward_server.hinge.space import unit
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.backends import Rewards, reward_backend
from capcritic.services.cli import app
from capcritic.services.pipeline import predictions_path

SC_RANK, CONTROL, REQUESTS = "sc-rank", "lambda-0", "requests.jsonl"
OTHER_RUNS = {CONTROL: "rl.rl_weight=0", "cider": "rl.rewards={cider=1}"}
RETRIEVER = "intfloat/e5-small-v2"
RESAMPLES = 10_000


def train_and_record(data: Path, folder: Path) -> None:
    """The usual command, with its training requests written down for `embedding_speed`."""

    @contextmanager
    def recording(*arguments: Any) -> Iterator[Rewards]:
        with reward_backend(*arguments) as rewards, (folder / REQUESTS).open("a", buffering=1) as file:
            submit = rewards.submit

            def write_and_submit(request: RewardRequest) -> Future[RewardAnswer]:
                if request.baseline:
                    print(request.model_dump_json(), file=file)
                return submit(request)

            with patch.object(rewards, "submit", write_and_submit):
                yield rewards

    with patch("capcritic.services.pipeline.reward_backend", recording):
        if status := app(
            ["train", str(data), "--recipe", RECIPE, "--out", str(folder / SC_RANK)], standalone_mode=False
        ):
            sys.exit(status)


def retrieval_scorer(references: Mapping[str, Sequence[str]]) -> Scorer:
    """1 if a caption is nearest to its own image, which stands as the mean of its references' vectors."""
    server, places = server_for(SentenceSettings(encoder=RETRIEVER)), {image: at for at, image in enumerate(references)}

    def embed(captions: Sequence[str]) -> NDArray[np.float32]:
        return server.embed([f"query: {as_embedded(caption, TRAINING_TOKENIZER)}" for caption in captions])[:, 0]

    vectors = embed([caption for captions in references.values() for caption in captions])
    center, starts = vectors.mean(0), np.cumsum([0, *map(len, references.values())])[:-1]
    images = unit(np.add.reduceat(unit(vectors - center), starts))

    def found(pairs: Pairs) -> NDArray[np.float64]:
        nearest = ((embed([caption for _, caption in pairs]) - center) @ images.T).argmax(1)
        return (nearest == [places[image] for image, _ in pairs]).astype(np.float64)

    return found


def predictions(run: Path, split: Split, model: str) -> Pairs:
    return [
        (str(row["image_id"]), row["caption"]) for row in json.loads(predictions_path(run, split, model).read_bytes())
    ]


def main() -> None:
    path, folder = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    train_and_record(path, folder)
    for name, setting in OTHER_RUNS.items():
        start = ["--from", str(folder / SC_RANK / "models" / "xe"), "--set", setting]
        subprocess.run([sys.executable, "-m", "capcritic", "train", path, "--out", folder / name, *start], check=True)

    recipe, data = load(path)
    server = server_for(recipe.hinge)
    for split in (split for split in data.photos if split != "train"):
        references = data.references(split)
        scorers = {
            "hinge": hinge_scorer(recipe.hinge, server, data, split, {}),
            "CIDEr": reward_scorer("cider", ReferenceSet.build(references)),
            "self-retrieval": retrieval_scorer(references),
        }
        systems = {"xe": predictions(folder / SC_RANK, split, "xe")}
        systems |= {name: predictions(folder / name, split, "rl") for name in (*OTHER_RUNS, SC_RANK)}
        print(f"\n{split}, {len(references):,} images. In brackets: the difference from {CONTROL}, as a 95% interval")
        for title, scorer in scorers.items():
            scores = {name: mean_of(scorer(pairs)) for name, pairs in systems.items()}
            for name, measured in scores.items():
                (gap,) = differences(scores[CONTROL], measured, RESAMPLES, seed=0)
                print(f"{title:15}{name:9}{gap.b:8.4f}  [{gap.interval[0]:+.4f}, {gap.interval[1]:+.4f}]")


if __name__ == "__main__":
    main()
