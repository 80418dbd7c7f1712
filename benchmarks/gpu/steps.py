"""Times each captioner's RL step against the textbook SCST step. `python3 -m benchmarks.gpu` runs this.

On a GPU, it also checks that sampling never synchronises with the host. Captioners that take their gradient through
the sampling loop are also timed with that loop captured as a CUDA graph, whose gradient is checked against eager mode.

The reward is a caption's length, which costs nothing, so only the learner is timed. `benchmarks.rl_speed` adds CIDEr-D
and Ray.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.gpu.timing import print_times
from benchmarks.textbook import textbook_loss
from capcritic.embedder.devices import autocast
from capcritic.learner.device_check import Finding
from capcritic.learner.objectives.losses import reinforce_loss
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.captioner import Captioner, Features
from capcritic.learner.policies.captions import Samples
from capcritic.learner.policies.decoding import draw_uniforms, sample
from capcritic.learner.policies.teacher_forcing import rescore
from capcritic.learner.policies.vocabulary import END, Vocabulary
from capcritic.learner.rollouts.credit import discount
from capcritic.learner.rollouts.rollout import Rollout

SAMPLES_PER_IMAGE = 5
REGIONS_PER_IMAGE = 16
MAX_LENGTH = 20
TYPICAL_LENGTH = 12
MAX_GRAPH_GRADIENT_ERROR = 0.05


class Sizes(NamedTuple):
    """The sizes of the batch and of the captioner."""

    images: int
    words: int
    feature_size: int
    hidden_size: int
    embedding_size: int


# A GPU gets the default recipe's sizes.
SIZES_BY_DEVICE = {
    "cuda": Sizes(images=32, words=2500, feature_size=768, hidden_size=384, embedding_size=192),
    "cpu": Sizes(images=2, words=30, feature_size=16, hidden_size=16, embedding_size=8),
}

Sampler = Callable[[Tensor, Tensor], tuple[Tensor, ...]]
"""A function that takes region features and uniform random numbers, and returns the fields of `Samples`."""

LossFunction = Callable[[], Tensor]


class SamplerModule(nn.Module):
    """A `Sampler` in the form that CUDA graph capture requires: a module that takes and returns only tensors."""

    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model = model

    def forward(self, regions: Tensor, uniforms: Tensor) -> tuple[Tensor, ...]:
        model = self.model
        with autocast(model.device), torch.set_grad_enabled(not model.parallel_forward):
            state = model.encode(_build_features(regions))
            samples = sample(model, state, MAX_LENGTH, uniforms=uniforms, copies=SAMPLES_PER_IMAGE)
        return samples.tokens, samples.log_probs, samples.entropies, samples.prefixes


def step_findings(device: torch.device) -> Iterator[Finding]:
    """Prints the step times of each kind of captioner. On a GPU, it also yields the findings about its sampler."""
    for kind in CAPTIONERS:
        yield from _benchmark_captioner(kind, device)


def _benchmark_captioner(kind: str, device: torch.device) -> Iterator[Finding]:
    torch.manual_seed(0)
    sizes = SIZES_BY_DEVICE[device.type]
    model = _build_captioner(kind, sizes).to(device).eval()
    regions = torch.randn(sizes.images, REGIONS_PER_IMAGE, sizes.feature_size, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)

    title = f"{kind:9} RL step"
    losses: dict[str, LossFunction] = {
        "textbook": partial(_textbook_loss, model, regions),
        "ours": partial(_capcritic_loss, model, SamplerModule(model), regions),
    }

    if device.type == "cuda":
        uniforms = draw_uniforms(model, sizes.images * SAMPLES_PER_IMAGE, MAX_LENGTH)
        syncs = _count_host_syncs(partial(SamplerModule(model), regions, uniforms))
        yield f"{kind:9} waits for the GPU in the token loop", syncs, 0

        if not model.parallel_forward:
            # Print the eager times before the capture too, in case it fails.
            _print_step_times(title, losses, optimizer, device)

            graphed_sampler = _capture_sampler(model, regions, uniforms)
            error = _graph_gradient_error(model, graphed_sampler, regions, uniforms)
            yield f"{kind:9} a graph's gradient against the loop's", error, MAX_GRAPH_GRADIENT_ERROR
            losses["ours as a graph"] = partial(_capcritic_loss, model, graphed_sampler, regions)

    _print_step_times(title, losses, optimizer, device)


def _build_captioner(kind: str, sizes: Sizes) -> Captioner:
    """Returns a captioner with random weights, whose samples are about as long as real captions."""
    vocabulary = Vocabulary([f"w{number}" for number in range(sizes.words)])
    model: Any = CAPTIONERS[kind](
        vocabulary,
        {"image": sizes.feature_size},
        hidden_size=sizes.hidden_size,
        embedding_size=sizes.embedding_size,
        dropout=0.0,
    )
    # This bias gives `END` a probability of about 1 / TYPICAL_LENGTH at each position.
    model.output.bias.data[END] = torch.tensor(sizes.words / TYPICAL_LENGTH).log()
    return model


def _build_features(regions: Tensor) -> Features:
    mask = regions.new_ones(regions.shape[:2], dtype=torch.bool)
    return {"pooled": regions.mean(1), "grid": regions, "grid_mask": mask}


def _length_rewards(captions: list[str], _image_indices: object = None) -> list[float]:
    return [float(len(caption)) for caption in captions]


def _textbook_loss(model: Captioner, regions: Tensor) -> Tensor:
    with autocast(regions.device):
        features = _build_features(regions)
        return textbook_loss(model, features, SAMPLES_PER_IMAGE, _length_rewards, use_cache=not model.parallel_forward)


def _capcritic_loss(model: Captioner, sampler: Sampler, regions: Tensor, uniforms: Tensor | None = None) -> Tensor:
    """Returns capcritic's REINFORCE loss, with the mean reward of an image's samples as their baseline."""
    if uniforms is None:
        uniforms = draw_uniforms(model, len(regions) * SAMPLES_PER_IMAGE, MAX_LENGTH)
    tokens, log_probs, entropies, prefixes = sampler(regions, uniforms)
    samples = Samples(tokens, log_probs, entropies, prefixes)
    texts = samples.decode(model.vocabulary).texts
    rewards = regions.new_tensor(_length_rewards(texts)).view(-1, SAMPLES_PER_IMAGE)

    if model.parallel_forward:
        with autocast(model.device):
            samples = rescore(model, model.encode(_build_features(regions)), samples)
    rollout = Rollout.from_samples(samples, texts, model.vocabulary)

    caption_advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    token_advantages = discount(caption_advantages, rollout.mask, gamma=1.0)
    return reinforce_loss(rollout.with_advantages(token_advantages), captions_in_update=rewards.numel())


def _print_step_times(
    title: str, losses: Mapping[str, LossFunction], optimizer: torch.optim.Optimizer, device: torch.device
) -> None:
    """Prints how long a whole optimizer step takes with each of `losses`."""

    def update(compute_loss: LossFunction) -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    variants = {name: partial(update, compute_loss) for name, compute_loss in losses.items()}
    print_times(title, variants, device)


def _count_host_syncs(run: Callable[[], object]) -> int:
    """Returns how often `run` makes the host wait for the GPU after a warm-up call, by torch's sync debug mode."""
    run()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert caught is not None
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _capture_sampler(model: Captioner, regions: Tensor, uniforms: Tensor) -> Sampler:
    """Returns a sampler whose forward and backward passes replay CUDA graphs."""
    model.zero_grad()
    graphed: Any = torch.cuda.make_graphed_callables(SamplerModule(model), (regions, uniforms), allow_unused_input=True)
    return graphed


def _graph_gradient_error(model: Captioner, graphed_sampler: Sampler, regions: Tensor, uniforms: Tensor) -> float:
    """Returns the relative error of the gradient through `graphed_sampler`, against eager mode on the same draws."""
    eager_gradient = _flat_gradient(model, SamplerModule(model), regions, uniforms)
    graphed_gradient = _flat_gradient(model, graphed_sampler, regions, uniforms)
    return float((eager_gradient - graphed_gradient).norm() / eager_gradient.norm())


def _flat_gradient(model: Captioner, sampler: Sampler, regions: Tensor, uniforms: Tensor) -> Tensor:
    model.zero_grad()
    _capcritic_loss(model, sampler, regions, uniforms).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
