"""Each captioner's decoding and training, checked on a device. This file and all it imports need only torch."""

import copy
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from capcritic.common.errors import SettingError
from capcritic.embedder.devices import autocast, choose_device, uses_bf16
from capcritic.learner.objectives.losses import cross_entropy_loss, reinforce_loss, rescored, teacher_forced
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.beam_search import beam_search
from capcritic.learner.policies.captioner import Captioner, Features, Source, repeat_rows
from capcritic.learner.policies.decoding import Captions, greedy, sample
from capcritic.learner.policies.vocabulary import END, Vocabulary

_IMAGES, _SAMPLES, _REGIONS, _FEATURES, _WORDS, _LENGTH = 16, 8, 9, 32, 30, 10
_STEPS = 60

Finding = tuple[str, float, float]
"""What was measured, its value, and the most that passes."""


def check_device(name: str) -> bool:
    """Print a line for each check, and say whether all passed."""
    if (device := choose_device(name)).type == "cpu":
        raise SettingError("Nothing was checked. The check holds a GPU against the CPU, so it needs a GPU.")
    precision = "bf16 autocast" if uses_bf16(device) else "float32"
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, {precision}")
    return report(captioners_findings(device))


def report(findings: Iterable[Finding]) -> bool:
    passed = []
    for what, value, most in findings:
        passed.append(value <= most)
        print(f"{'ok' if passed[-1] else 'FAILED':6} {what}: {value:.2g} (at most {most:g})", flush=True)
    print(f"{sum(passed)} passed, {len(passed) - sum(passed)} failed")
    return all(passed)


def captioners_findings(device: torch.device) -> Iterator[Finding]:
    for kind, captioner_class in CAPTIONERS.items():
        torch.manual_seed(0)
        vocabulary = Vocabulary([f"w{number}" for number in range(_WORDS)])
        sizes: dict[Source, int] = {"image": _FEATURES, "objects": _FEATURES}
        model = captioner_class(vocabulary, sizes, hidden_size=64, embedding_size=32, dropout=0.0).eval()
        yield from ((f"{kind:9} {what}", value, most) for what, value, most in _findings(model.to(device)))


def _findings(model: Captioner) -> Iterator[Finding]:
    grid = torch.randn(_IMAGES, 1, _FEATURES) + 0.1 * torch.randn(_IMAGES, _REGIONS, _FEATURES)
    mask = torch.ones(_IMAGES, _REGIONS, dtype=torch.bool)
    on_cpu = {"pooled": grid.mean(1), "grid": grid, "grid_mask": mask, "objects": grid.flip(2), "objects_mask": mask}
    features = {name: tensor.to(model.device) for name, tensor in on_cpu.items()}
    lengths = torch.randint(2, _LENGTH, (_IMAGES, 1))
    tokens = torch.randint(END + 1, _WORDS, (_IMAGES, _LENGTH)).masked_fill(torch.arange(_LENGTH) >= lengths, END)
    targets = Captions(tokens.to(model.device))
    tolerance = 0.1 if uses_bf16(model.device) else 1e-3

    with torch.no_grad(), autocast(model.device):
        state = model.encode(features)
        logits = teacher_forced(model, state, targets).cpu()
        samples = sample(model, state, _LENGTH, copies=_SAMPLES)
        policy = model.policy(teacher_forced(model, repeat_rows(model, state, _SAMPLES), samples))
    with torch.no_grad():
        twin = copy.deepcopy(model).cpu()
        expected = teacher_forced(twin, twin.encode(on_cpu), Captions(tokens))
    again = policy.gather(1, samples.tokens[samples.mask][:, None])[:, 0]
    yield "logits against float32 on the CPU", _largest_gap(logits, expected), tolerance
    yield (
        "sampled against re-scored log-probabilities",
        _largest_gap(samples.log_probs[samples.mask], again),
        tolerance,
    )

    learner = copy.deepcopy(model)
    before = _miss_rate(learner, features)
    _fit(learner, lambda: _reinforce(learner, features))
    yield "misses after REINFORCE, as a share of those before", _miss_rate(learner, features) / before, 0.5
    untouched = sum(weight.grad is None for weight in learner.parameters())
    yield "weights that REINFORCE gave no gradient", untouched, 0

    _fit(model, lambda: cross_entropy_loss(model, model.encode(features), targets))
    with torch.no_grad(), autocast(model.device):
        state = model.encode(features)
        likeliest, narrow, wide = (
            greedy(model, state, _LENGTH),
            *(beam_search(model, state, _LENGTH, n) for n in (1, 3)),
        )
    yield "captions that greedy search gets wrong after XE", _rows_differing(likeliest, targets), 0
    yield "captions that beam 3 gets wrong after XE", _rows_differing(wide, targets), 0
    yield "captions where beam 1 is not greedy", _rows_differing(narrow, likeliest), 0


def _fit(model: Captioner, compute_loss: Callable[[], Tensor]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        with autocast(model.device):
            loss = compute_loss()
        loss.backward()
        optimizer.step()


def _toy_rewards(captions: Captions) -> Tensor:
    """The share of a full-length caption that is the vocabulary's first word."""
    return (captions.tokens == END + 1).float().mean(1)


def _reinforce(model: Captioner, features: Features) -> Tensor:
    state = model.encode(features)
    samples = sample(model, state, _LENGTH, copies=_SAMPLES)
    if model.parallel_forward:
        samples = rescored(model, state, samples)
    rewards = _toy_rewards(samples)
    return reinforce_loss(samples, rewards - rewards.mean(), gamma=0.9, captions_in_update=len(rewards))


@torch.no_grad()
def _miss_rate(model: Captioner, features: Features) -> float:
    with autocast(model.device):
        return 1 - _toy_rewards(sample(model, model.encode(features), _LENGTH)).mean().item()


def _largest_gap(left: Tensor, right: Tensor) -> float:
    return (left.float() - right.float()).abs().max().item()


def _rows_differing(left: Captions, right: Captions) -> int:
    return int((left.tokens != right.tokens).any(1).sum())
