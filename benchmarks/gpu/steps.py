"""Each captioner's RL step beside the textbook's, and with its sampler captured as a CUDA graph.

All get a reward that costs nothing, so this times the learner alone. `benchmarks.rl_speed` adds CIDEr-D and Ray.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gpu.timing import print_times
from benchmarks.textbook import textbook_loss
from capcritic.embedder.devices import autocast
from capcritic.learner.device_check import Finding
from capcritic.learner.objectives.losses import reinforce_loss
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.captioner import Captioner, Features
from capcritic.learner.policies.decoding import Samples, draw_uniforms, sample
from capcritic.learner.policies.teacher_forcing import rescore
from capcritic.learner.policies.vocabulary import END, Vocabulary
from capcritic.learner.rollouts.credit import discount
from capcritic.learner.rollouts.rollout import Rollout

SAMPLES, MAX_LENGTH, USUAL_LENGTH = 5, 20, 12
# Images a step, words, and the sizes of the features, the hidden state and a word. A GPU's are the default recipe's.
SIZES = {"cuda": (32, 2500, 768, 384, 192), "cpu": (2, 30, 16, 16, 8)}
Sampler = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class Sampling(nn.Module):
    """From an image's regions and random numbers to samples, in tensors alone, as a graph's capture needs it."""

    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model = model

    def forward(self, regions: Tensor, uniforms: Tensor) -> tuple[Tensor, ...]:
        model = self.model
        with autocast(model.device), torch.set_grad_enabled(not model.parallel_forward):
            found = sample(model, model.encode(features_of(regions)), MAX_LENGTH, uniforms=uniforms, copies=SAMPLES)
        return found.tokens, found.log_probs, found.entropies, found.prefixes


def features_of(regions: Tensor) -> Features:
    mask = regions.new_ones(regions.shape[:2], dtype=torch.bool)
    return {"pooled": regions.mean(1), "grid": regions, "grid_mask": mask}


def lengths(captions: list[str], _: object = None) -> list[float]:
    return [float(len(text)) for text in captions]


def our_loss(model: Captioner, sampler: Sampler, regions: Tensor, uniforms: Tensor | None = None) -> Tensor:
    uniforms = draw_uniforms(model, len(regions) * SAMPLES, MAX_LENGTH) if uniforms is None else uniforms
    samples = Samples(*sampler(regions, uniforms))
    texts = samples.decode(model.vocabulary).texts
    rewards = regions.new_tensor(lengths(texts)).view(-1, SAMPLES)
    if model.parallel_forward:
        with autocast(model.device):
            samples = rescore(model, model.encode(features_of(regions)), samples)
    rollout = Rollout.from_samples(samples, texts, model.vocabulary)
    advantages = discount((rewards - rewards.mean(1, keepdim=True)).flatten(), rollout.mask, gamma=1.0)
    return reinforce_loss(rollout.with_advantages(advantages), rewards.numel())


def gradient_of(model: Captioner, loss: Callable[[], Tensor]) -> Tensor:
    model.zero_grad()
    loss().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def step_findings(device: torch.device) -> Iterator[Finding]:
    for kind in CAPTIONERS:
        yield from _of_one(kind, device)


def _of_one(kind: str, device: torch.device) -> Iterator[Finding]:
    torch.manual_seed(0)
    images, words, size, hidden_size, embedding_size = SIZES[device.type]
    vocabulary, sizes = Vocabulary([f"w{number}" for number in range(words)]), {"embedding_size": embedding_size}
    model: Any = CAPTIONERS[kind](vocabulary, {"image": size}, hidden_size=hidden_size, dropout=0.0, **sizes)
    model.output.bias.data[END] = torch.tensor(words / USUAL_LENGTH).log()  # So that captions end when real ones do.
    model, regions = model.to(device).eval(), torch.randn(images, 16, size, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)

    def update(loss: Callable[[], Tensor]) -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def textbook() -> Tensor:
        with autocast(device):
            return textbook_loss(model, features_of(regions), SAMPLES, lengths, cached=not model.parallel_forward)

    losses: dict[str, Callable[[], Tensor]] = {"textbook": textbook}
    losses["ours"] = partial(our_loss, model, Sampling(model), regions)
    if device.type == "cuda":
        uniforms = draw_uniforms(model, images * SAMPLES, MAX_LENGTH)
        yield f"{kind:9} waits for the GPU in the token loop", _waits(partial(Sampling(model), regions, uniforms)), 0
        if not model.parallel_forward:  # Timed before the capture too, in case that fails.
            print_times(f"{kind:9} RL step", {name: partial(update, each) for name, each in losses.items()}, device)
            model.zero_grad()
            graph: Any = torch.cuda.make_graphed_callables(
                Sampling(model), (regions, uniforms), allow_unused_input=True
            )
            plain, graphed = (
                gradient_of(model, partial(our_loss, model, each, regions, uniforms))
                for each in (Sampling(model), graph)
            )
            yield (
                f"{kind:9} a graph's gradient against the loop's",
                float((plain - graphed).norm() / plain.norm()),
                0.05,
            )
            losses["ours as a graph"] = partial(our_loss, model, graph, regions)
    print_times(f"{kind:9} RL step", {name: partial(update, each) for name, each in losses.items()}, device)


def _waits(work: Callable[[], object]) -> int:
    """As CUDA's own tracing counts them."""
    work()
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in seen or ())
