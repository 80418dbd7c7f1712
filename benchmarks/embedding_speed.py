"""The embedding server, over Ray, against plain transformers loops, on the captions that a run sampled.

Usage: python -m benchmarks.embedding_speed DATA FOLDER, where FOLDER is one that `benchmarks.sc_rank` has filled.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.sc_rank import REQUESTS
from benchmarks.scoring import hinge_with, load
from capcritic.common.messages import ScoreRequest
from capcritic.common.tokenizer import spaced_tokens
from capcritic.embedder.serving.models import ServerPlan, Vectors
from capcritic.services.cluster.guarded_ray import local_ray
from capcritic.services.train.data import TrainingData

# The plain loop keeps nothing between steps, so a share of them tells its time for all.
PLAIN_EVERY = 5
TOLERANCE = 1e-4

# A step's samples, and its images' references.
Step = tuple[list[str], list[str]]
Embed = Callable[[Sequence[str], Sequence[str]], Vectors]


def recorded_steps(path: Path, data: TrainingData) -> list[Step]:
    requests = map(ScoreRequest.model_validate_json, path.read_text().splitlines())
    # A run that was killed repeats some steps.
    steps = {tuple(item.image_id for item in request.items): request.items for request in requests}
    references = data.references("train")
    return [
        (
            [text for item in items for text in (*item.captions, item.baseline_caption) if text is not None],
            [spaced_tokens(text) for item in items for text in references[item.image_id]],
        )
        for items in steps.values()
    ]


def plain_loops(name: str, layers: int) -> tuple[Embed, Embed]:
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    known: dict[str, Vectors] = {}

    @torch.inference_mode()
    def plain(samples: Sequence[str], references: Sequence[str]) -> Vectors:
        batch = tokenizer([*samples, *references], padding=True, truncation=True, return_tensors="pt")
        states, mask = (
            model(**batch, output_hidden_states=True).hidden_states[-layers:],
            batch.attention_mask[..., None],
        )
        return torch.stack([(state * mask).sum(1) / mask.sum(1) for state in states], dim=1).numpy()

    def with_cached_references(samples: Sequence[str], references: Sequence[str]) -> Vectors:
        new = [text for text in references if text not in known]
        vectors = plain(samples, new)
        known.update(zip(new, vectors[len(samples) :], strict=True))
        return np.concatenate([vectors[: len(samples)], [known[text] for text in references]])

    return plain, with_cached_references


def main() -> int:
    path, folder = map(Path, sys.argv[1:])
    recipe, data = load(path)
    steps = recorded_steps(folder / REQUESTS, data)
    hinge = hinge_with(recipe.reward_tables.get("hinge", {}))
    plan = ServerPlan([hinge], cache_mib=2048)
    plain, cached = plain_loops(hinge.settings.encoder, hinge.settings.layers)

    with local_ray(cpus=1, shared_bytes=0):
        from capcritic.embedder.serving.replicas import ModelPool

        with closing(ModelPool(plan, torch.get_num_threads())) as replicas:
            server = partial(replicas.models.encode, hinge.models[0])
            loops: dict[str, Embed] = {"embedding server": server, "plain, cached references": cached, "plain": plain}
            server(["started"])
            plain(["started"], [])
            seconds, gap = np.full((len(loops), len(steps)), np.nan), 0.0
            for number, step in enumerate(steps):  # They take turns, so a change in the machine's speed reaches all.
                answers = []
                for row, embed in enumerate(loops.values()):
                    if embed is not plain or number % PLAIN_EVERY == 0:
                        started = time.perf_counter()
                        answers.append(embed(*step))
                        seconds[row, number] = time.perf_counter() - started
                gap = max(gap, np.ptp(answers, axis=0).max())

    first_pass = len(data.photos["train"]) // recipe.rl.batch_size
    print(f"{len(steps):,} steps of {len(steps[0][0])} samples and {len(steps[0][1])} references, from an empty cache")
    for title, part in {
        "all steps": seconds,
        f"the first {first_pass}, all references new": seconds[:, :first_pass],
    }.items():
        print(f"\n{title:40}{'ms a step':>10}{'x server':>10}")
        means = np.nanmean(part, axis=1)
        for name, mean in zip(loops, means, strict=True):
            print(f"{name:40}{1000 * mean:10.0f}{mean / means[0]:10.2f}")
    print(f"\nLargest difference in a vector: {gap:.1e}")
    return 0 if gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
