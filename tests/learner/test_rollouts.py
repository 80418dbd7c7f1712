"""The sampler, the scorer and credit, each without a loss; and the order in which the RL step calls them."""

from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from tiny import random_features, tiny_captioner, token_log_probs

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common.dataset import Example
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.rollouts.credit import assign_credit, caption_advantages
from capcritic.learner.rollouts.sampler import RolloutSampler
from capcritic.learner.rollouts.scoring import RolloutScorer
from capcritic.learner.settings import RlSettings

REFERENCES = {"0": ("a b", "a"), "1": ("b c d", "b a"), "2": ("e f",)}
MAX_LENGTH = 5
SETTINGS = RlSettings(batch_size=3, samples=4, temperature=1)


@pytest.fixture
def images():
    torch.manual_seed(0)
    features = random_features(len(REFERENCES))
    examples = [Example(image, Path(), captions, "train") for image, captions in REFERENCES.items()]
    return ImageSet(examples, lambda rows: {name: tensor[rows] for name, tensor in features.items()})


def sample_rollout(model, images, reference_model=None):
    sampler = RolloutSampler(model, images, SETTINGS, max_length=MAX_LENGTH, seed=0, reference_model=reference_model)
    (batch,) = sampler.micro_batches(step=0, shard=slice(None))
    sampled = sampler.sample(batch)
    return batch, sampled, sampled.parts[0].build()


@pytest.mark.parametrize("kind", ["guided", "conv"])
def test_a_rollout_has_the_log_probabilities_of_the_policy_and_of_the_reference_model(images, kind):
    model = tiny_captioner(kind)
    reference_model = tiny_captioner(kind, seed=1)
    batch, _, rollout = sample_rollout(model, images, reference_model)
    assert rollout.log_probs.requires_grad
    assert not rollout.sampler_log_probs.requires_grad
    assert not rollout.reference_log_probs.requires_grad

    features = images.features(batch.rows)
    for row, mask in enumerate(rollout.mask):
        tokens = rollout.tokens[row, mask].tolist()
        image = row // SETTINGS.samples
        expected = token_log_probs(model, features, image, tokens)
        torch.testing.assert_close(rollout.log_probs[row, mask], expected)
        torch.testing.assert_close(rollout.sampler_log_probs[row, mask], expected)
        expected = token_log_probs(reference_model, features, image, tokens)
        torch.testing.assert_close(rollout.reference_log_probs[row, mask], expected)


def test_a_rollouts_offsets_point_into_its_texts(images):
    model = tiny_captioner("guided")
    _, _, rollout = sample_rollout(model, images)
    assert rollout.offsets.shape == (*rollout.tokens.shape, 2)
    for text, tokens, spans in zip(rollout.texts, rollout.tokens.tolist(), rollout.offsets.tolist(), strict=True):
        assert [text[start:end] for start, end in spans] == [model.vocabulary.decode([token]) for token in tokens]


def test_credit_gives_each_token_the_discounted_advantage_of_its_caption(images):
    references = prepare_reference_set(REFERENCES)
    scorer = RolloutScorer(
        inline_backend(references), images.examples, SETTINGS, reference_set=references.name, baseline="leave-one-out"
    )
    batch, sampled, rollout = sample_rollout(tiny_captioner("guided"), images)
    answer = scorer.submit(batch.rows, sampled.captions).result()
    assert any(caption_advantages(answer))

    credit = assign_credit(answer, rollout, gamma=0.5).advantages
    for row, advantage in enumerate(caption_advantages(answer)):
        length = int(rollout.mask[row].sum())
        expected = [advantage * 0.5**tokens_after for tokens_after in reversed(range(length))]
        assert credit[row].tolist() == pytest.approx(expected + [0] * (MAX_LENGTH - length))

    # Such values would make the backward pass slow, and move no weight.
    answer.items[0].advantages = [1e-33, -1e-33, 1e-9, -1e-9]
    assert assign_credit(answer, rollout, gamma=1).advantages[:4, 0].tolist() == pytest.approx(
        [0, 0, 1e-9, -1e-9], abs=0, rel=1e-6
    )


def test_the_default_step_computes_no_offsets(images, monkeypatch):
    monkeypatch.setattr(Vocabulary, "offsets", lambda *_: pytest.fail("Offsets were computed."))
    references = prepare_reference_set(REFERENCES)
    backend = inline_backend(references)
    Reinforce(tiny_captioner("guided"), images, SETTINGS, MAX_LENGTH, 0, backend, references.name).backward(0)


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [(True, "submit submit wait submit wait wait"), (False, "submit wait submit wait wait submit wait wait wait")],
)
def test_the_next_micro_batch_is_sampled_while_the_last_is_scored(images, overlap, expected):
    references = prepare_reference_set(REFERENCES)
    backend = inline_backend(references)
    events = []

    class RecordingFuture(Future):
        def result(self):
            events.append("wait")
            return super().result()

    class RecordingBackend:
        def submit(self, request):
            events.append("submit")
            future = RecordingFuture()
            future.set_result(backend.submit(request).result())
            return future

    settings = RlSettings(batch_size=3, micro_batches=3)
    model = tiny_captioner("guided")
    step = Reinforce(
        model, images, settings, MAX_LENGTH, 0, RecordingBackend(), references.name, overlap_scoring=overlap
    )
    step.backward(0)
    assert events == expected.split()
