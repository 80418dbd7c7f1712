"""Measures how many new captions each model-based reward scores in a second, in float32 and in int8.

The rewards that embed text are compared with plain loops over a transformers model. Every step has new images, so no
reference is cached, as in a training run's first pass over its data.

Usage: python -m benchmarks.model_speed [DATA]
"""

import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.corpus import FLICKR8K, SAMPLES_PER_IMAGE, Corpus, load_corpus, splice_caption
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.photos import Photo
from capcritic.embedder.pretrained import silence_transformers
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.rewards.registry import BUILT_IN, find_rewards
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet

STEP_IMAGES_BY_REWARD = {"hinge": 32, "soft_match": 32, "critic": 6, "image_match": 1}
REWARDS_WITH_PLAIN_LOOPS = ("hinge", "soft_match")
# One more step comes before these, as a warm-up.
TIMED_STEPS = 6
MAX_CAPTION_WORDS = 20
SORTED_BATCH_SIZE = 32
# This is more than the texts of any step, so they all go in one batch.
UNLIMITED_BATCH_SIZE = 10_000

Step = list[ScoreItem]
StepScorer = Callable[[Step], list[float]]
"""A function that returns the reward of each caption in a step."""


def make_reward_scorer(reward: str, precision: str, data: CaptionSet, cache_mib: int = 512) -> StepScorer:
    """Loads a reward's models at a precision, and returns a function that scores a step with that reward."""
    settings: dict[str, Any] = {"precision": precision}
    if reward == "hinge":
        # A small sample and a small bank make the reward quick to fit.
        settings["sample"] = 64
        settings["bank"] = 128

    rewards = find_rewards([reward], {reward: settings})
    models = ModelServer(ServerPlan(list(rewards.values()), cache_mib=cache_mib))
    prepared = prepare_set(data, rewards, models)

    def score_step(step: Step) -> list[float]:
        request = ScoreRequest(items=step, rewards={reward: 1})
        values = []
        for item in score(request, prepared, models).items:
            values.extend(item.rewards)
        return values

    return score_step


def make_plain_loops(data: CaptionSet) -> dict[str, StepScorer]:
    """Returns the baselines, by title. They only embed a step's captions and references, and return no rewards."""
    encoder_name = BUILT_IN["hinge"].settings.encoder
    with silence_transformers():
        model: Any = transformers.AutoModel.from_pretrained(encoder_name)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(encoder_name)

    @torch.inference_mode()
    def embed_step(batch_size: int, step: Step) -> list[float]:
        texts: list[str] = []
        for item in step:
            texts.extend(item.captions)
            texts.extend(data.references[int(item.image_id)])
        texts.sort(key=len)

        for start in range(0, len(texts), batch_size):
            batch = tokenizer(texts[start : start + batch_size], padding=True, truncation=True, return_tensors="pt")
            token_vectors = model(**batch).last_hidden_state * batch.attention_mask[..., None]
            token_vectors.sum(1)  # The pooling is part of the work to be timed, though its result is not needed.
        return []

    return {
        "plain loop": partial(embed_step, UNLIMITED_BATCH_SIZE),
        "plain, in sorted batches": partial(embed_step, SORTED_BATCH_SIZE),
    }


def make_steps(corpus: Corpus, image_count: int, rng: random.Random) -> list[Step]:
    """Returns the warm-up step and the timed steps. Each has `image_count` images that no earlier step had."""
    steps = []
    for step_number in range(TIMED_STEPS + 1):
        first_image = step_number * image_count
        steps.append([make_item(corpus, image, rng) for image in range(first_image, first_image + image_count)])
    return steps


def make_item(corpus: Corpus, image: int, rng: random.Random) -> ScoreItem:
    captions = []
    for _ in range(SAMPLES_PER_IMAGE):
        words = splice_caption(rng.choice(corpus[image]), corpus, rng).split()
        captions.append(" ".join(words[:MAX_CAPTION_WORDS]))
    return ScoreItem(image_id=str(image), captions=captions)


def benchmark_reward(reward: str, data: CaptionSet, steps: list[Step]) -> None:
    """Prints a reward's speed at each precision, and how much each precision changes its values."""
    scorers = make_plain_loops(data) if reward in REWARDS_WITH_PLAIN_LOOPS else {}
    for precision in ("float32", "int8"):
        scorers[precision] = make_reward_scorer(reward, precision, data)

    seconds_by_scorer: dict[str, list[float]] = {title: [] for title in scorers}
    values_by_scorer: dict[str, list[float]] = {title: [] for title in scorers}
    # The scorers take turns, so that a change in the machine's speed affects them all alike.
    for step in steps:
        for title, scorer in scorers.items():
            started = time.perf_counter()
            values_by_scorer[title] += scorer(step)
            seconds_by_scorer[title].append(time.perf_counter() - started)

    print_speeds(reward, seconds_by_scorer, captions_per_step=SAMPLES_PER_IMAGE * len(steps[0]))
    print_precision_errors(reward, data, steps[0], values_by_scorer)


def print_speeds(reward: str, seconds_by_scorer: dict[str, list[float]], captions_per_step: int) -> None:
    """Prints each scorer's captions per second, and its speed relative to the first scorer's."""
    without_warm_up = {title: seconds[1:] for title, seconds in seconds_by_scorer.items()}
    baseline_seconds = np.array(next(iter(without_warm_up.values())))

    for title, seconds in without_warm_up.items():
        captions_per_second = captions_per_step / median(seconds)
        speedup = np.median(baseline_seconds / seconds)
        print(f"{reward:12}{title:26}{captions_per_second:12.1f}{speedup:8.2f}", flush=True)


def print_precision_errors(
    reward: str, data: CaptionSet, first_step: Step, values_by_scorer: dict[str, list[float]]
) -> None:
    """Prints how far the values in int8 and float16 are from those in float32, and how batching changes float16."""
    float32_values = values_by_scorer["float32"]
    int8_errors = np.abs(np.subtract(values_by_scorer["int8"], float32_values))

    # Without a cache, a caption is computed again when it is scored alone.
    score_in_float16 = make_reward_scorer(reward, "float16", data, cache_mib=0)
    items = first_step[:2]
    batched_values = np.array(score_in_float16(items))
    unbatched_values = []
    for item in items:
        for caption in item.captions:
            single_caption_item = item.model_copy(update={"captions": [caption]})
            unbatched_values += score_in_float16([single_caption_item])

    float16_errors = np.abs(batched_values - float32_values[: len(batched_values)])
    batching_errors = np.abs(batched_values - unbatched_values)
    print(
        f"{'':12}Rewards spread by {np.std(float32_values):.2g}. int8 moves them by {int8_errors.mean():.1g}, and at "
        f"most {int8_errors.max():.1g}; float16 by at most {float16_errors.max():.1g}, and "
        f"by {batching_errors.max():.1g} with the batch."
    )


def main() -> None:
    rng = random.Random(0)
    data_path = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    corpus_name, corpus = load_corpus(data_path, rng)
    data = CaptionSet.from_references({str(image): texts for image, texts in enumerate(corpus)})
    # Any photos will do, because the cost does not depend on whether a photo matches its captions.
    photo_paths = sorted((data_path or FLICKR8K).rglob("*.jpg"))[: TIMED_STEPS + 1]

    print(f"{corpus_name}; {torch.get_num_threads()} thread(s), {torch.backends.cpu.get_cpu_capability()}")
    print(f"{'reward':12}{'':26}{'captions/s':>12}{'ratio':>8}")
    for reward, image_count in STEP_IMAGES_BY_REWARD.items():
        reward_data = data
        if "photo" in BUILT_IN[reward].needs:
            if len(photo_paths) <= TIMED_STEPS:
                continue
            reward_data = replace(data, photos=[Photo.from_file(path) for path in photo_paths])
        benchmark_reward(reward, reward_data, make_steps(corpus, image_count, rng))


if __name__ == "__main__":
    main()
