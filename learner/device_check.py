"""Checks each captioner's decoding and training on a GPU. This module, and all that it imports, needs only torch."""

import copy
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from capcritic.common.errors import SettingError
from capcritic.embedder.devices import autocast, choose_device, uses_bf16
from capcritic.learner.objectives.losses import cross_entropy_loss, reinforce_loss
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.beam_search import beam_search
from capcritic.learner.policies.captioner import Captioner, Features, Source, repeat_rows
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.decoding import greedy, sample
from capcritic.learner.policies.teacher_forcing import rescore, teacher_forced_logits
from capcritic.learner.policies.vocabulary import END, Vocabulary
from capcritic.learner.rollouts.credit import discount
from capcritic.learner.rollouts.rollout import Rollout

_IMAGES = 16
_SAMPLES_PER_IMAGE = 8
_REGIONS = 9
_FEATURE_SIZE = 32
_WORDS = 30
_MAX_LENGTH = 10
_STEPS = 60

Finding = tuple[str, float, float]
"""The result of one check: its description, the measured value, and the highest value that passes."""


def check_device(name: str) -> bool:
    """Runs the checks on the named GPU, prints a line for each, and returns whether all passed."""
    device = choose_device(name)
    if device.type == "cpu":
        raise SettingError("Nothing was checked. The check compares a GPU with the CPU, so it needs a GPU.")
    precision = "bf16 autocast" if uses_bf16(device) else "float32"
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, {precision}")
    return report(check_captioners(device))


def report(findings: Iterable[Finding]) -> bool:
    """Prints each finding as it arrives, and returns whether all passed."""
    passes = 0
    failures = 0
    for description, value, limit in findings:
        if value <= limit:
            passes += 1
            verdict = "ok"
        else:
            failures += 1
            verdict = "FAILED"
        print(f"{verdict:6} {description}: {value:.2g} (at most {limit:g})", flush=True)
    print(f"{passes} passed, {failures} failed")
    return failures == 0


def check_captioners(device: torch.device) -> Iterator[Finding]:
    """Yields the findings for a small model of each kind of captioner."""
    for kind, captioner_class in CAPTIONERS.items():
        torch.manual_seed(0)
        vocabulary = Vocabulary([f"w{number}" for number in range(_WORDS)])
        sizes: dict[Source, int] = {"image": _FEATURE_SIZE, "objects": _FEATURE_SIZE}
        model = captioner_class(vocabulary, sizes, hidden_size=64, embedding_size=32, dropout=0.0).eval()
        for description, value, limit in _check_captioner(model.to(device)):
            yield f"{kind:9} {description}", value, limit


def _check_captioner(model: Captioner) -> Iterator[Finding]:
    cpu_features = _random_features()
    cpu_targets = _random_captions()
    features = {name: tensor.to(model.device) for name, tensor in cpu_features.items()}
    targets = Captions(cpu_targets.tokens.to(model.device))
    tolerance = 0.1 if uses_bf16(model.device) else 1e-3

    with torch.no_grad():
        cpu_model = copy.deepcopy(model).cpu()
        cpu_logits = teacher_forced_logits(cpu_model, cpu_model.encode(cpu_features), cpu_targets)
    with torch.no_grad(), autocast(model.device):
        logits = teacher_forced_logits(model, model.encode(features), targets).cpu()
    yield "logits against float32 on the CPU", _max_difference(logits, cpu_logits), tolerance
    yield "sampled against re-scored log-probabilities", _rescoring_error(model, features), tolerance

    yield from _check_reinforce(copy.deepcopy(model), features)
    yield from _check_xe_and_search(model, features, targets)


def _random_features() -> Features:
    grid = torch.randn(_IMAGES, 1, _FEATURE_SIZE) + 0.1 * torch.randn(_IMAGES, _REGIONS, _FEATURE_SIZE)
    mask = torch.ones(_IMAGES, _REGIONS, dtype=torch.bool)
    return {"pooled": grid.mean(1), "grid": grid, "grid_mask": mask, "objects": grid.flip(2), "objects_mask": mask}


def _random_captions() -> Captions:
    lengths = torch.randint(2, _MAX_LENGTH, (_IMAGES, 1))
    words = torch.randint(END + 1, _WORDS, (_IMAGES, _MAX_LENGTH))
    return Captions(words.masked_fill(torch.arange(_MAX_LENGTH) >= lengths, END))


@torch.no_grad()
def _rescoring_error(model: Captioner, features: Features) -> float:
    """Returns the largest difference between sampled and teacher-forced log-probabilities of the same tokens."""
    with autocast(model.device):
        state = model.encode(features)
        samples = sample(model, state, _MAX_LENGTH, copies=_SAMPLES_PER_IMAGE)
        logits = teacher_forced_logits(model, repeat_rows(model, state, _SAMPLES_PER_IMAGE), samples)
        all_log_probs = model.policy(logits)
    token_log_probs = all_log_probs.gather(1, samples.tokens[samples.mask][:, None])[:, 0]
    return _max_difference(samples.log_probs[samples.mask], token_log_probs)


def _check_reinforce(model: Captioner, features: Features) -> Iterator[Finding]:
    """Trains the model on a toy reward, which it must learn."""
    misses_before = _miss_rate(model, features)
    _fit(model, lambda: _toy_reinforce_loss(model, features))
    yield "misses after REINFORCE, as a share of those before", _miss_rate(model, features) / misses_before, 0.5

    without_gradient = sum(weight.grad is None for weight in model.parameters())
    yield "weights that REINFORCE gave no gradient", without_gradient, 0


def _check_xe_and_search(model: Captioner, features: Features, targets: Captions) -> Iterator[Finding]:
    """Trains the model to memorise `targets`, which every search must then find."""
    _fit(model, lambda: cross_entropy_loss(model, model.encode(features), targets))
    with torch.no_grad(), autocast(model.device):
        state = model.encode(features)
        by_greedy = greedy(model, state, _MAX_LENGTH)
        by_one_beam = beam_search(model, state, _MAX_LENGTH, width=1)
        by_three_beams = beam_search(model, state, _MAX_LENGTH, width=3)
    yield "captions that greedy search gets wrong after XE", _count_differing(by_greedy, targets), 0
    yield "captions that beam 3 gets wrong after XE", _count_differing(by_three_beams, targets), 0
    yield "captions where beam 1 is not greedy", _count_differing(by_one_beam, by_greedy), 0


def _fit(model: Captioner, compute_loss: Callable[[], Tensor]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        with autocast(model.device):
            loss = compute_loss()
        loss.backward()
        optimizer.step()


def _toy_rewards(captions: Captions) -> Tensor:
    """Returns, for each caption, the fraction of all its positions that hold the vocabulary's first word."""
    return (captions.tokens == END + 1).float().mean(1)


def _toy_reinforce_loss(model: Captioner, features: Features) -> Tensor:
    state = model.encode(features)
    samples = sample(model, state, _MAX_LENGTH, copies=_SAMPLES_PER_IMAGE)
    if model.parallel_forward:
        samples = rescore(model, state, samples)
    rollout = Rollout.from_samples(samples, samples.decode(model.vocabulary).texts, model.vocabulary)

    rewards = _toy_rewards(samples)
    advantages = discount(rewards - rewards.mean(), rollout.mask, gamma=0.9)
    return reinforce_loss(rollout.with_advantages(advantages), captions_in_update=len(rewards))


@torch.no_grad()
def _miss_rate(model: Captioner, features: Features) -> float:
    """Returns how far the mean toy reward of the model's samples is below 1."""
    with autocast(model.device):
        samples = sample(model, model.encode(features), _MAX_LENGTH)
    return 1 - _toy_rewards(samples).mean().item()


def _max_difference(left: Tensor, right: Tensor) -> float:
    return (left.float() - right.float()).abs().max().item()


def _count_differing(left: Captions, right: Captions) -> int:
    return int((left.tokens != right.tokens).any(1).sum())
