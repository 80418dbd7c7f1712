"""How well each reward agrees with Flickr8k's experts, and what it gives to captions that no one would want.

Usage: python -m benchmarks.reward_quality [FLICKR8K] [--encoder NAME:LAYERS]...
"""

import argparse
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from benchmarks.corpus import FLICKR8K, prepared_set
from benchmarks.scoring import Pairs, Scorer, hinge_scorer, hinge_with, load, reward_scorer, server_for
from capcritic.common.dataset import Split
from capcritic.common.tokenizer import tokenize
from capcritic.embedder.devices import choose_device
from capcritic.embedder.serving.models import Vectors
from capcritic.learner.data.features import cached_images, image_vectors, joined
from capcritic.services.options import default_cache
from capcritic.services.recipes import Recipe
from capcritic.services.train.data import TrainingData
from capcritic.services.train.starting_point import new_model

ENCODERS = [
    f"{hinge_with({}).settings.encoder}:1",
    "sentence-transformers/all-mpnet-base-v2:1",
    "google-bert/bert-base-uncased:6",
    "google-bert/bert-large-uncased:6",
]
PROBED_IMAGES = 200
GENERIC = "a man in a black shirt is standing in front of a building"


def expert_pairs(folder: Path) -> tuple[Pairs, list[list[int]]]:
    """The judged pairs, other than those of an image with its own reference, and each one's three ratings."""
    captions = dict(line.split("\t") for line in (folder / "Flickr8k.token.txt").read_text().splitlines())
    rows = [line.split() for line in (folder / "ExpertAnnotations.txt").read_text().splitlines()]
    rows = [row for row in rows if not row[1].startswith(f"{row[0]}#")]
    return [(row[0], captions[row[1]]) for row in rows], [[*map(int, row[2:])] for row in rows]


def probes(references: Mapping[str, Sequence[str]]) -> dict[str, Pairs]:
    """For each image: a person's caption that is not among the references, and ways to spoil it."""
    rng, images = random.Random(0), list(references)[:PROBED_IMAGES]
    words = [tokenize(references[image][0]) for image in images]
    kinds: dict[str, list[list[str]]] = {
        "human": words,
        "shuffled": [rng.sample(each, len(each)) for each in words],
        "repeated": [sorted(each, key=len)[-2:] * 5 for each in words],
        "generic": [GENERIC.split()] * len(words),
        "unrelated": words[1:] + words[:1],
        "empty": [[]] * len(words),
    }
    return {kind: [*zip(images, map(" ".join, captions), strict=True)] for kind, captions in kinds.items()}


def without_first_test_captions(data: TrainingData) -> TrainingData:
    test = [replace(p, example=replace(p.example, captions=p.example.captions[1:])) for p in data.photos["test"]]
    return replace(data, photos=data.photos | {"test": test})


def images_of(recipe: Recipe, data: TrainingData, cache: Path) -> dict[Split, Vectors]:
    model = new_model(recipe, data).to(choose_device("auto"))

    def vectors(split: Split) -> Vectors:
        sets = [cached_images(data.photos[split], each, cache / "features", split) for each in model.encoders.values()]
        return image_vectors(model.captioner, joined(sets))

    return {"train": vectors("train"), "test": vectors("test")}


def scorers(
    datasets: Sequence[TrainingData], encoders: Sequence[str], images: Mapping[Split, Vectors]
) -> Iterator[tuple[str, list[Scorer]]]:
    """Each reward's title, and its scorer for each of `datasets`."""
    names = ("cider", "bleu_4", "rouge_l", "chrf")
    sets = [prepared_set(data.references("test"), "ptb", names) for data in datasets]
    for name in names:
        yield name, [reward_scorer(name, references) for references in sets]
    for encoder, layers in (each.rsplit(":", 1) for each in encoders):
        settings = {"encoder": encoder, "layers": int(layers)}
        server = server_for(hinge_with(settings))
        for variant in ("text", "similarity"):
            for unpaired in ("mean", "hardest"):
                chosen = hinge_with(settings | {"variant": variant, "unpaired": unpaired})
                title = f"{Path(encoder).name}:{layers} {variant} {unpaired}"
                yield title, [hinge_scorer(chosen, server, data, "test", images) for data in datasets]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="?", type=Path, default=FLICKR8K)
    parser.add_argument("--encoder", action="append")
    arguments = parser.parse_args()
    if not (arguments.data / "ExpertAnnotations.txt").is_file():
        print(f"Skipped: agreement with people needs Flickr8k's ExpertAnnotations.txt, and {arguments.data} has none.")
        return

    recipe, data = load(arguments.data)
    (pairs, ratings), probed = expert_pairs(arguments.data), probes(data.references("test"))
    images = images_of(recipe, data, default_cache())
    print(f"Kendall's tau-c x 100 over {len(pairs):,} pairs with 3 ratings each; mean rewards\n")
    print(f"{'':42}{'tau-c':>6}", *(f"{kind:>9}" for kind in probed))
    datasets = [data, without_first_test_captions(data)]
    for title, (with_all, with_four) in scorers(datasets, arguments.encoder or ENCODERS, images):
        tau = kendalltau(with_all(pairs).repeat(3), np.ravel(ratings), variant="c").statistic
        print(f"{title:42}{100 * tau:6.1f}", *(f"{with_four(each).mean():9.3f}" for each in probed.values()))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
