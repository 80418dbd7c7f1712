"""New captions a second for each reward that holds a model, in float32 and int8, beside plain transformers loops.

Usage: python -m benchmarks.model_speed [DATA]. Each step has new images, so this is a run's first pass over its data.
"""

import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.corpus import FLICKR8K, SAMPLES, load_corpus, spliced
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.photos import Photo
from capcritic.embedder.pretrained import quiet
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.rewards.registry import BUILT_IN, find_rewards
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet

IMAGES_A_STEP = {"hinge": 32, "soft_match": 32, "critic": 6, "image_match": 1}
STEPS, MOST_WORDS, SORTED_BATCH = 6, 20, 32
Way = Callable[[list[ScoreItem]], list[float]]


def our_way(name: str, precision: str, data: CaptionSet, cache_mib: int = 512) -> Way:
    fitted_quickly = {"sample": 64, "bank": 128} if name == "hinge" else {}
    rewards = find_rewards([name], {name: {"precision": precision, **fitted_quickly}})
    models = ModelServer(ServerPlan([*rewards.values()], cache_mib=cache_mib))
    ready = prepare_set(data, rewards, models)

    def rewards_of(items: list[ScoreItem]) -> list[float]:
        answer = score(ScoreRequest(items=items, rewards={name: 1}), ready, models)
        return [reward for item in answer.items for reward in item.rewards]

    return rewards_of


def plain_loops(data: CaptionSet) -> dict[str, Way]:
    """They only embed the samples and the new references, and compute no reward from the vectors."""
    name = BUILT_IN["hinge"].settings.encoder
    with quiet():
        model: Any = transformers.AutoModel.from_pretrained(name)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    @torch.inference_mode()
    def embed(size: int, items: list[ScoreItem]) -> list[float]:
        texts = sorted(chain(*([*item.captions, *data.references[int(item.image_id)]] for item in items)), key=len)
        for start in range(0, len(texts), size):
            batch = tokenizer(texts[start : start + size], padding=True, truncation=True, return_tensors="pt")
            (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        return []

    return {"plain loop": partial(embed, 10_000), "plain, in sorted batches": partial(embed, SORTED_BATCH)}


def steps_of(corpus: list[list[str]], images: int, rng: random.Random) -> list[list[ScoreItem]]:
    def item(image: int) -> ScoreItem:
        samples = (spliced(rng.choice(corpus[image]), corpus, rng).split()[:MOST_WORDS] for _ in range(SAMPLES))
        return ScoreItem(image_id=str(image), captions=[*map(" ".join, samples)])

    return [[*map(item, range(step * images, (step + 1) * images))] for step in range(STEPS + 1)]


def compare(name: str, data: CaptionSet, steps: list[list[ScoreItem]]) -> None:
    ways = plain_loops(data) if name in ("hinge", "soft_match") else {}
    ways |= {precision: our_way(name, precision, data) for precision in ("float32", "int8")}
    seconds: dict[str, list[float]] = {title: [] for title in ways}
    rewards: dict[str, list[float]] = {title: [] for title in ways}
    for items in steps:  # They take turns, so that a change in the machine's speed reaches them all.
        for title, way in ways.items():
            started = time.perf_counter()
            rewards[title] += way(items)
            seconds[title].append(time.perf_counter() - started)
    peer = np.array(next(iter(seconds.values()))[1:])
    for title, (_, *taken) in seconds.items():
        rate = SAMPLES * len(steps[0]) / median(taken)
        print(f"{name:12}{title:26}{rate:12.1f}{np.median(peer / taken):8.2f}", flush=True)

    few, half = steps[0][:2], our_way(name, "float16", data, cache_mib=0)
    together, moved = np.array(half(few)), np.abs(np.subtract(rewards["int8"], rewards["float32"]))
    alone = [half([item.model_copy(update={"captions": [text]})])[0] for item in few for text in item.captions]
    first = rewards["float32"][: len(alone)]
    print(
        f"{'':12}Rewards spread by {np.std(rewards['float32']):.2g}. int8 moves them by {moved.mean():.1g}, and at "
        f"most {moved.max():.1g}; float16 by at most {np.abs(together - first).max():.1g}, and "
        f"by {np.abs(together - alone).max():.1g} with the batch."
    )


def main() -> None:
    rng, folder = random.Random(0), Path(sys.argv[1]) if sys.argv[1:] else None
    title, corpus = load_corpus(folder, rng)
    data = CaptionSet.of({str(image): texts for image, texts in enumerate(corpus)})
    files = sorted((folder or FLICKR8K).rglob("*.jpg"))[: STEPS + 1]  # Which photo it is does not change the cost.
    print(f"{title}; {torch.get_num_threads()} thread(s), {torch.backends.cpu.get_cpu_capability()}")
    print(f"{'reward':12}{'':26}{'captions/s':>12}{'ratio':>8}")
    for name, images in IMAGES_A_STEP.items():
        if "photo" not in BUILT_IN[name].needs:
            compare(name, data, steps_of(corpus, images, rng))
        elif len(files) > STEPS:
            compare(name, replace(data, photos=[*map(Photo.of, files)]), steps_of(corpus, images, rng))


if __name__ == "__main__":
    main()
