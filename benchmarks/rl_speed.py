"""Times capcritic's RL step, with CIDEr-D computed by a Ray actor, against a textbook SCST step and an XE step.

The textbook step is in `benchmarks.textbook`, and gets its CIDEr-D from SacreEOS. Each captioner is first trained
briefly on the corpus, so that its samples have a realistic length.

Usage: `python -m benchmarks.rl_speed [DATA]`. DATA is a data set whose training captions are the corpus. Without it,
the corpus is Flickr8k, or generated text if Flickr8k is missing.
"""

import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from numpy.typing import NDArray
from sacreeos.metric.cider_d import CiderD

from benchmarks.corpus import load_corpus, prepare_reference_set
from benchmarks.textbook import TEXTBOOK_LENGTH, textbook_loss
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

ROUNDS_BY_RECIPE = {"flickr8k": 12, "sc-rank-cpu": 4}
"""The recipes whose captioners are timed, and the number of rounds for each."""
STEPS_PER_ROUND = 2

RL_SETTINGS = RlSettings(batch_size=32, samples=5, temperature=1)  # The textbook step samples at 1 too.
CAPTIONS_PER_STEP = RL_SETTINGS.batch_size * RL_SETTINGS.samples
MAX_LENGTH = 20

PRETRAINING_SETTINGS = XeSettings(batch_size=24, lr=2e-3)
PRETRAINING_STEPS = 150

FEATURE_SIZES: dict[Source, int] = {"image": 768, "objects": 256}
DISTINCT_IMAGES = 64
DEVICE = choose_device("auto")

Metrics = dict[str, float]
Step = Callable[[int], Metrics]
"""A function that takes a step number, runs that step's forward and backward passes, and returns its metrics."""


def random_images(corpus: list[list[str]]) -> ImageSet:
    """Returns images with the corpus's captions and random features, whose values do not affect a step's cost."""
    grid = torch.randn(DISTINCT_IMAGES, 16, FEATURE_SIZES["image"]).to(DEVICE)
    objects = torch.randn(DISTINCT_IMAGES, 36, FEATURE_SIZES["objects"]).to(DEVICE)
    all_features = {
        "grid": grid,
        "objects": objects,
        "grid_mask": grid.new_ones(grid.shape[:2], dtype=torch.bool),
        "objects_mask": objects.new_ones(objects.shape[:2], dtype=torch.bool),
    }

    def features(rows: NDArray[np.int64]) -> Features:
        return {name: tensor[rows % DISTINCT_IMAGES] for name, tensor in all_features.items()}

    examples = [
        Example(image_id=image_id, path=Path(), captions=tuple(captions), split="train")
        for image_id, captions in enumerate(corpus)
    ]
    return ImageSet(examples, features)


def timed_update(model: Captioner, optimizer: torch.optim.Optimizer, step: Step, step_number: int) -> Metrics:
    """Runs one whole update, and returns the step's metrics together with the update's time as `seconds`."""
    started = time.perf_counter()
    optimizer.zero_grad()
    metrics = step(step_number)
    torch.nn.utils.clip_grad_norm_(model.parameters(), RL_SETTINGS.clip_norm)
    optimizer.step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return metrics | {"seconds": time.perf_counter() - started}


def pretrain_captioner(settings: ModelSettings, images: ImageSet) -> Captioner:
    """Builds a captioner, and trains it briefly with cross-entropy."""
    captions = chain.from_iterable(example.captions for example in images.examples)
    vocabulary = Vocabulary.from_captions(captions, settings.min_word_count)
    feature_sizes = {source: FEATURE_SIZES[source] for source in settings.sources}
    model = settings.build(vocabulary, feature_sizes).to(DEVICE)

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    step = CrossEntropy(model, images, PRETRAINING_SETTINGS, MAX_LENGTH, seed=0).backward
    for step_number in range(PRETRAINING_STEPS):
        lr_factor = PRETRAINING_SETTINGS.lr_factor(step_number, PRETRAINING_STEPS)
        optimizer.param_groups[0]["lr"] = PRETRAINING_SETTINGS.lr * lr_factor
        timed_update(model, optimizer, step, step_number)
    return model


def build_textbook_step(model: Captioner, images: ImageSet, cider: CiderD) -> Step:
    """Returns the textbook SCST step, which reports the time that it spends in `cider` as `reward_wait`."""

    def step(step_number: int) -> Metrics:
        rows = batch_rows(seed=0, count=len(images.examples), batch_size=RL_SETTINGS.batch_size, step=step_number)
        reward_seconds = []

        def compute_rewards(captions: list[str], image_indices: list[int]) -> list[float]:
            started = time.perf_counter()
            references = [list(images.examples[rows[index]].captions) for index in image_indices]
            _, scores = cider.compute(captions, references)
            reward_seconds.append(time.perf_counter() - started)
            return list(scores)

        features = images.features(rows)
        use_cache = not model.parallel_forward
        loss = textbook_loss(model, features, RL_SETTINGS.samples, compute_rewards, use_cache=use_cache)
        loss.backward()
        return {"reward_wait": sum(reward_seconds)}

    return step


def build_steps(
    model: Captioner, images: ImageSet, cider: CiderD, rewards: RewardBackend, reference_set: str
) -> dict[str, Step]:
    """Returns the steps to compare, by their titles in the table."""

    def build_rl_step(settings: RlSettings) -> Step:
        objective = Reinforce(model, images, settings, MAX_LENGTH, seed=0, rewards=rewards, reference_set=reference_set)
        return objective.backward

    return {
        "textbook SCST": build_textbook_step(model, images, cider),
        "XE": CrossEntropy(model, images, XeSettings(batch_size=CAPTIONS_PER_STEP), MAX_LENGTH, seed=0).backward,
        "our RL": build_rl_step(RL_SETTINGS),
        "our RL, credit by word": build_rl_step(RL_SETTINGS.model_copy(update={"credit": "word"})),
        "our RL, greedy baseline": build_rl_step(RL_SETTINGS.model_copy(update={"baseline": "greedy"})),
    }


def time_steps(model: Captioner, steps: Mapping[str, Step], rounds: int) -> dict[str, list[Metrics]]:
    """Returns the metrics of every timed update, by the step's title. One warm-up update of each is left out."""
    # With a learning rate of 0, the whole update is timed, yet every round has the same weights.
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)
    for step in steps.values():
        timed_update(model, optimizer, step, step_number=0)

    # The steps take turns, so that a change in the machine's speed affects them all alike.
    history: dict[str, list[Metrics]] = defaultdict(list)
    for round_number in range(rounds):
        first_step = 1 + round_number * STEPS_PER_ROUND
        for title, step in steps.items():
            for step_number in range(first_step, first_step + STEPS_PER_ROUND):
                history[title].append(timed_update(model, optimizer, step, step_number))
    return history


def print_table(heading: str, history: Mapping[str, list[Metrics]]) -> None:
    """Prints each step's median time, how it compares with the textbook and XE, and how long it waits for rewards."""
    median_seconds = {}
    for title, updates in history.items():
        median_seconds[title] = median(update["seconds"] for update in updates)

    mean_length = fmean(update["length"] for update in history["our RL"])
    print(f"\n{heading}: samples have {mean_length:.1f} words; medians of {len(history['XE'])} steps")
    print(f"{'':24} {'ms':>6} {'captions/s':>11} {'x textbook':>11} {'cost in XE steps':>17} {'waits for rewards':>18}")

    for title, updates in history.items():
        seconds = median_seconds[title]
        speedup = median_seconds["textbook SCST"] / seconds
        cost_in_xe_steps = seconds / median_seconds["XE"]
        total_wait = sum(update.get("reward_wait", 0) for update in updates)
        total_seconds = sum(update["seconds"] for update in updates)
        ratios = f"{speedup:11.2f} {cost_in_xe_steps:17.2f} {total_wait / total_seconds:18.1%}"
        print(f"{title:24} {1000 * seconds:6.0f} {CAPTIONS_PER_STEP / seconds:11.0f} {ratios}", flush=True)


def benchmark_recipe(recipe: str, images: ImageSet, cider: CiderD, rewards: RewardBackend, reference_set: str) -> None:
    """Times every step with the captioner of a built-in recipe, and prints the table."""
    settings = build_recipe(read_recipe(recipe), recipe).model
    model = pretrain_captioner(settings, images)
    steps = build_steps(model, images, cider, rewards, reference_set)
    history = time_steps(model, steps, rounds=ROUNDS_BY_RECIPE[recipe])
    print_table(f"{settings.kind}, as in {recipe}", history)


def main() -> None:
    torch.manual_seed(0)
    data_path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    title, corpus = load_corpus(data_path, random.Random(0))
    images = random_images(corpus)
    cider = CiderD(corpus_refss=corpus)

    mean_length = fmean(len(caption.split()) for caption in chain.from_iterable(corpus))
    print(f"{title}, whose captions have {mean_length:.1f} words; {DEVICE}, {torch.get_num_threads()} threads")
    print(
        f"A step has {CAPTIONS_PER_STEP} captions. "
        f"The textbook samples {TEXTBOOK_LENGTH} tokens, and we sample up to {MAX_LENGTH}."
    )

    with local_ray(cpus=1, shared_bytes=2**28):
        # These modules import Ray, which reads its settings on import, so `local_ray` must have set them first.
        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import run_actor_pools

        with (
            run_actor_pools(cluster=None, actors=1, server=ServerPlan(rewards=())) as pools,
            closing(RayRewards(pools.scorers, NO_MODELS)) as rewards,
        ):
            references = {str(image_id): captions for image_id, captions in enumerate(corpus)}
            stored_set = rewards.store(prepare_reference_set(references))
            reference_set = rewards.add(stored_set)
            for recipe in ROUNDS_BY_RECIPE:
                benchmark_recipe(recipe, images, cider, rewards, reference_set)


if __name__ == "__main__":
    main()
