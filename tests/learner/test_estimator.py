"""The real RL step, sampler and rewards included, against gradients found by enumerating every caption."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import every_caption, random_features, tiny_captioner, token_log_probs

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common import token_choices
from capcritic.common.dataset import Example
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.losses import reinforce_loss
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.policies.captions import Captions, Samples
from capcritic.learner.policies.teacher_forcing import teacher_forced_logits
from capcritic.learner.policies.vocabulary import END, Vocabulary
from capcritic.learner.rollouts import sampler
from capcritic.learner.rollouts.credit import discount
from capcritic.learner.rollouts.rollout import Rollout
from capcritic.learner.settings import RlSettings

REFERENCES = {"0": ("a b", "a"), "1": ("b b a", "b a"), "2": ("c",)}
LENGTH, SAMPLES, IMAGES = 3, 3, 2
TOLERANCE = 0.03


class World:
    def __init__(self, kind="guided", dropout=0.5, temperature=1, rewards=None):
        self.rewards = rewards or {"cider": 1}
        # With dropout, which the step must turn off.
        self.model = tiny_captioner(kind, "ab", seed=1, dropout=dropout)
        self.features, self.temperature = random_features(IMAGES), temperature
        self.references = prepare_reference_set(REFERENCES, rewards=self.rewards)
        self.backend = inline_backend(self.references)
        self.captions = every_caption(self.model, LENGTH)

    def gradient(self, scalar):
        return torch.cat([each.flatten() for each in torch.autograd.grad(scalar, list(self.model.parameters()))])

    def enumerate(self, image):
        """Every caption's token log-probabilities, and its reward."""
        item = ScoreItem(
            image_id=str(image),
            captions=[self.model.vocabulary.decode(tokens) for tokens in self.captions],
            ended=[tokens[-1] == END for tokens in self.captions],
        )
        request = ScoreRequest(items=[item], reference_set=self.references.name, rewards=self.rewards, end_token=True)
        rewards = np.array(self.backend.submit(request).result().items[0].rewards)
        model, features = self.model.eval(), self.features
        return [token_log_probs(model, features, image, each, self.temperature) for each in self.captions], rewards

    def exact(self):
        """The gradient of the expected reward itself."""
        pairs = [pair for image in range(IMAGES) for pair in zip(*self.enumerate(image), strict=True)]
        return self.gradient(sum(log_probs.sum().exp() * reward for log_probs, reward in pairs) / IMAGES)

    def formula(self, baseline, gamma, limit=None):
        """sum_w p(w) E[advantage | w] sum_t gamma^(tokens after t) grad log p(w_t)."""
        total = 0
        for image in range(IMAGES):
            log_probs, rewards = self.enumerate(image)
            probs = np.array([each.sum().exp().item() for each in log_probs])
            for own, prob, reward in zip(log_probs, probs, rewards, strict=True):
                advantage = self.expected_advantage(baseline, image, reward, probs, rewards)
                later = enumerate(own.flip(0), start=limit - len(own) if limit else 0)
                total += prob * advantage * sum(gamma**after * each for after, each in later)
        return self.gradient(total / IMAGES)

    def expected_advantage(self, baseline, image, reward, probs, rewards):
        if baseline == "greedy":
            tokens = ()
            while tokens not in self.captions:
                options = [(*tokens, token) for token in range(END if tokens else END + 1, 4)]
                tokens = max(options, key=lambda each: token_log_probs(self.model, self.features, image, each)[-1])
            return reward - rewards[self.captions.index(tokens)]
        if baseline != "group":
            return reward - probs @ rewards
        expected = 0
        for others in map(list, itertools.product(range(len(probs)), repeat=SAMPLES - 1)):
            group = np.array([reward, *rewards[others]])
            expected += probs[others].prod() * (reward - group.mean()) / (group.std(ddof=1) + 1e-6)
        return expected

    def objective(self, baseline, gamma, batch_size=24_000, **weights):
        examples = [Example(str(image), Path(), REFERENCES[str(image)], "train") for image in range(IMAGES)]
        images = ImageSet(examples, lambda rows: {name: each[rows] for name, each in self.features.items()})
        weights.setdefault("rewards", self.rewards)
        settings = RlSettings(
            batch_size=batch_size, samples=SAMPLES, baseline=baseline, gamma=gamma, micro_batches=7, **weights
        )
        settings = settings.model_copy(update={"temperature": self.temperature})
        torch.manual_seed(0)
        return Reinforce(self.model.train(), images, settings, LENGTH, 0, self.backend, self.references.name)

    def estimate(self, *arguments, **settings):
        self.objective(*arguments, **settings).backward(0)
        return -torch.cat([weight.grad.flatten() for weight in self.model.parameters()])


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("baseline", ["greedy", "sample", "leave-one-out"])
def test_unbiased_baselines_give_the_gradient_of_the_expected_reward(baseline):
    world = World()
    assert distance(world.formula(baseline, 1), world.exact()) < 1e-4
    assert distance(world.estimate(baseline, 1), world.exact()) < TOLERANCE


def test_the_convolutional_captioners_second_pass_gives_that_gradient_too():
    world = World("conv")
    assert distance(world.estimate("leave-one-out", 1, batch_size=12_000), world.exact()) < 2 * TOLERANCE


@pytest.mark.parametrize(("kind", "baseline"), [("guided", "sample"), ("conv", "leave-one-out")])
def test_at_a_temperature_it_is_the_gradient_of_that_distributions_reward(kind, baseline):
    world = World(kind, temperature=0.5)
    assert distance(World(kind).exact(), world.exact()) > 8 * TOLERANCE, "too alike for this test to see"
    assert distance(world.estimate(baseline, 1, batch_size=12_000), world.exact()) < 2 * TOLERANCE


@pytest.mark.parametrize(("kind", "temperature", "candidates"), [("guided", 1, 1), ("guided", 0.5, 6), ("conv", 1, 2)])
def test_credit_by_word_gives_the_gradient_of_the_expected_reward(kind, temperature, candidates, monkeypatch):
    monkeypatch.setattr(sampler, "CANDIDATES_PER_TOKEN", candidates)  # With fewer than 3, some draws are not listed.
    world = World(kind, temperature=temperature)
    assert distance(world.estimate("leave-one-out", 1, batch_size=8000, credit="word"), world.exact()) < TOLERANCE


def test_credit_by_word_stays_unbiased_with_wrong_token_texts_a_late_cut_and_a_reward_of_whole_captions(monkeypatch):
    monkeypatch.setattr(Vocabulary, "added_text", lambda self, token: " b")
    monkeypatch.setattr(token_choices, "MAX_PREFIX_CHARACTERS", 2)
    monkeypatch.setattr(sampler, "CANDIDATES_PER_TOKEN", 2)
    world = World(rewards={"cider": 1, "repetition_penalty": 3})
    assert distance(World().exact(), world.exact()) > 8 * TOLERANCE, "too alike for this test to see"
    assert distance(world.estimate("leave-one-out", 1, batch_size=12_000, credit="word"), world.exact()) < 2 * TOLERANCE


def test_credit_by_word_is_less_noisy_than_credit_by_caption():
    def squared_error(credit):
        world = World()
        exact = world.exact()
        objective = world.objective("leave-one-out", 1, batch_size=8, credit=credit)
        total = 0
        for step in range(40):
            world.model.zero_grad()
            objective.backward(step)
            total += distance(-torch.cat([weight.grad.flatten() for weight in world.model.parameters()]), exact) ** 2
        return total

    assert squared_error("word") < squared_error("caption") / 2


@pytest.mark.parametrize(("kind", "credit"), list(itertools.product(["guided", "conv"], ["caption", "word"])))
def test_the_kl_term_gives_the_gradient_of_the_divergence_from_the_starting_model(kind, credit, monkeypatch):
    monkeypatch.setattr(sampler, "CANDIDATES_PER_TOKEN", 2)
    world = World(kind)
    start = [[each.sum().item() for each in world.enumerate(image)[0]] for image in range(IMAGES)]
    objective = world.objective("leave-one-out", 1, batch_size=12_000, kl_weight=2, rewards={"cider": 0}, credit=credit)
    with torch.no_grad():
        for weight in world.model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    now = [[each.sum() for each in world.enumerate(image)[0]] for image in range(IMAGES)]
    pairs = zip(itertools.chain(*now), itertools.chain(*start), strict=True)
    divergence = sum(ours.exp() * (ours - theirs) for ours, theirs in pairs) / IMAGES
    assert objective.backward(0)["kl"] == pytest.approx(divergence.item(), rel=0.05)
    found = torch.cat([weight.grad.flatten() for weight in world.model.parameters()])
    assert distance(found, 2 * world.gradient(divergence)) < 2 * TOLERANCE


def test_the_loss_is_the_weighted_sum_of_xe_and_rl_per_caption():
    def gradient(**weights):
        return World("conv", dropout=0).estimate("greedy", 1, batch_size=8, **weights)

    world = World("conv", dropout=0)
    references = [
        (image, world.model.vocabulary.encode(text)[:LENGTH])
        for image in range(IMAGES)
        for text in REFERENCES[str(image)]
    ]
    likelihood = 0
    for image, tokens in references:
        state = world.model.encode({name: each[image : image + 1] for name, each in world.features.items()})
        logits = teacher_forced_logits(world.model, state, Captions(torch.tensor([tokens])))
        likelihood += logits.log_softmax(1)[range(len(tokens)), tokens].sum() / len(references)
    xe, rl = gradient(xe_weight=1, rl_weight=0), gradient()
    assert distance(xe, world.gradient(likelihood)) < 1e-4
    assert distance(gradient(xe_weight=0.5, rl_weight=3), 0.5 * xe + 3 * rl) < 1e-4


@pytest.mark.parametrize(
    ("baseline", "gamma"), [("group", 1), ("group", 0.5), ("greedy", 0.5), ("sample", 0.5), ("leave-one-out", 0.5)]
)
def test_biased_estimators_give_their_enumerated_formula(baseline, gamma):
    world = World()
    expected = world.formula(baseline, gamma)
    assert distance(world.exact(), expected) > 4 * TOLERANCE, "the bias is too small for this test to see"
    assert distance(world.estimate(baseline, gamma), expected) < TOLERANCE


def test_discounted_from_the_limit_no_baseline_moves_the_mean_gradient():
    world = World()
    assert distance(world.formula("greedy", 0.5), world.formula("sample", 0.5)) > 4 * TOLERANCE
    expected = world.formula("sample", 0.5, LENGTH)
    assert distance(world.formula("greedy", 0.5, LENGTH), expected) < 1e-4
    assert distance(world.estimate("greedy", 0.5, discount_from="limit"), expected) < TOLERANCE


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
def test_each_token_is_discounted_from_the_end_of_its_own_caption(gamma):
    tokens, log_probs = torch.tensor([[2, END, END], [2, 3, 2]]), torch.zeros(2, 3, requires_grad=True)
    rollout = Rollout.from_samples(Samples(tokens, log_probs, log_probs, tokens), ["a", "a b a"], Vocabulary("ab"))
    advantages = discount(torch.tensor([4.0, -8.0]), rollout.mask, gamma)
    reinforce_loss(rollout.with_advantages(advantages), 4).backward()
    assert log_probs.grad.tolist() == [[-gamma, -1, 0], [2 * gamma**2, 2 * gamma, 2]]
