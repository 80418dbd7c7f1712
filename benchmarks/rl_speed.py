"""Our RL step, with CIDEr-D over Ray, against the textbook SCST step and an XE step. Usage: rl_speed.py [DATA]

Each captioner is first trained a little on the real captions, so that its samples have their usual length.
"""

import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from numpy.typing import NDArray
from sacreeos.metric.cider_d import CiderD

from benchmarks.corpus import load_corpus, prepare_reference_set
from benchmarks.textbook import LENGTH, textbook_loss
from capcritic.common.dataset import Example
from capcritic.common.messages import RewardBackend
from capcritic.embedder.devices import choose_device
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.objectives.xe import CrossEntropy
from capcritic.learner.policies.captioner import Captioner, Features, Source
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.randomness import batch_rows
from capcritic.learner.settings import ModelSettings, RlSettings, XeSettings
from capcritic.services.cluster.guarded_ray import local_ray
from capcritic.services.recipes import build_recipe, read_recipe

RECIPES = {"flickr8k": 12, "sc-rank-cpu": 4}
"""Whose captioners are timed, and in how many rounds."""
RL = RlSettings(batch_size=32, samples=5)
CAPTIONS, MAX_LENGTH = RL.batch_size * RL.samples, 20
WARM_UP, WARM_UP_STEPS = XeSettings(batch_size=24, lr=2e-3), 150
SIZES: dict[Source, int] = {"image": 768, "objects": 256}
STEPS_IN_A_TURN, DEVICE = 2, choose_device("auto")

Step = Callable[[int], dict[str, float]]


def random_images(corpus: list[list[str]]) -> ImageSet:
    """Features of the recipes' shapes. Their values do not change what a step costs."""
    regions = {"grid": torch.randn(64, 16, SIZES["image"]), "objects": torch.randn(64, 36, SIZES["objects"])}
    regions = {name: each.to(DEVICE) for name, each in regions.items()}
    table = regions | {f"{name}_mask": each[:, :, 0].isfinite() for name, each in regions.items()}

    def features(rows: NDArray[np.int64]) -> Features:
        return {name: each[rows % len(each)] for name, each in table.items()}

    return ImageSet([Example(image, Path(), tuple(texts), "train") for image, texts in enumerate(corpus)], features)


def update(model: Captioner, optimizer: torch.optim.Optimizer, step: Step, number: int) -> dict[str, float]:
    started = time.perf_counter()
    optimizer.zero_grad()
    metrics = step(number)
    torch.nn.utils.clip_grad_norm_(model.parameters(), RL.clip_norm)
    optimizer.step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return metrics | {"seconds": time.perf_counter() - started}


def briefly_trained(settings: ModelSettings, images: ImageSet) -> Captioner:
    vocabulary = Vocabulary.from_captions(
        (text for each in images.examples for text in each.captions), settings.min_word_count
    )
    model = settings.build(vocabulary, {source: SIZES[source] for source in settings.sources}).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    step = CrossEntropy(model, images, WARM_UP, MAX_LENGTH, seed=0).backward
    for number in range(WARM_UP_STEPS):
        optimizer.param_groups[0]["lr"] = WARM_UP.lr * WARM_UP.lr_factor(number, WARM_UP_STEPS)
        update(model, optimizer, step, number)
    return model


def textbook_step(model: Captioner, images: ImageSet, cider: CiderD) -> Step:
    def step(number: int) -> dict[str, float]:
        rows, waits = batch_rows(0, len(images.examples), RL.batch_size, number), []

        def rewards(captions: list[str], owners: list[int]) -> list[float]:
            started = time.perf_counter()
            _, scores = cider.compute(captions, [list(images.examples[rows[each]].captions) for each in owners])
            waits.append(time.perf_counter() - started)
            return list(scores)

        textbook_loss(model, images.features(rows), RL.samples, rewards, cached=not model.parallel_forward).backward()
        return {"reward_wait": sum(waits)}

    return step


def compare(recipe: str, images: ImageSet, cider: CiderD, rewards: RewardBackend, reference_set: str) -> None:
    settings = build_recipe(read_recipe(recipe), recipe).model
    model = briefly_trained(settings, images)
    # The whole update is timed, but leaves the weights as they are, so that every turn has the same model.
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)
    with_greedy = RL.model_copy(update={"baseline": "greedy"})
    steps: dict[str, Step] = {
        "textbook SCST": textbook_step(model, images, cider),
        "XE": CrossEntropy(model, images, XeSettings(batch_size=CAPTIONS), MAX_LENGTH, seed=0).backward,
        "our RL": Reinforce(model, images, RL, MAX_LENGTH, 0, rewards, reference_set).backward,
        "our RL, greedy baseline": Reinforce(
            model, images, with_greedy, MAX_LENGTH, 0, rewards, reference_set
        ).backward,
    }
    for step in steps.values():
        update(model, optimizer, step, 0)
    seen: dict[str, list[dict[str, float]]] = defaultdict(list)
    for turn in range(RECIPES[recipe]):  # They take turns, so that a change in the machine's speed reaches them all.
        for title, step in steps.items():
            seen[title] += [
                update(model, optimizer, step, 1 + turn * STEPS_IN_A_TURN + n) for n in range(STEPS_IN_A_TURN)
            ]

    seconds = {title: median(each["seconds"] for each in updates) for title, updates in seen.items()}
    length = fmean(each["length"] for each in seen["our RL"])
    print(f"\n{settings.kind}, as in {recipe}: samples have {length:.1f} words; medians of {len(seen['XE'])} steps")
    print(f"{'':24} {'ms':>6} {'captions/s':>11} {'x textbook':>11} {'cost in XE steps':>17} {'waits for rewards':>18}")
    for title, taken in seconds.items():
        wait = sum(each.get("reward_wait", 0) for each in seen[title]) / sum(each["seconds"] for each in seen[title])
        ratios = f"{seconds['textbook SCST'] / taken:11.2f} {taken / seconds['XE']:17.2f} {wait:18.1%}"
        print(f"{title:24} {1000 * taken:6.0f} {CAPTIONS / taken:11.0f} {ratios}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    title, corpus = load_corpus(Path(sys.argv[1]) if sys.argv[1:] else None, random.Random(0))
    images, cider = random_images(corpus), CiderD(corpus_refss=corpus)
    length = fmean(len(text.split()) for texts in corpus for text in texts)
    print(f"{title}, whose captions have {length:.1f} words; {DEVICE}, {torch.get_num_threads()} threads")
    print(f"A step has {CAPTIONS} captions. The textbook samples {LENGTH} tokens, and we sample up to {MAX_LENGTH}.")
    with local_ray(cpus=1, shared_bytes=2**28):
        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import run_actor_pools

        with run_actor_pools(None, 1, ServerPlan(())) as pools, closing(RayRewards(pools.scorers, NO_MODELS)) as pool:
            name = pool.add(
                pool.store(prepare_reference_set({str(image): texts for image, texts in enumerate(corpus)}))
            )
            for recipe in RECIPES:
                compare(recipe, images, cider, pool, name)


if __name__ == "__main__":
    main()
