"""The likeliest tokens at each position, which credit by word needs: in each decoding loop, and for chat models."""

from pathlib import Path

import pytest
import torch
from chat_models import features_of, with_trained_adapter
from PIL import Image
from second_device import second_device
from tiny import random_features, tiny_captioner, token_log_probs
from tiny_chat import CHAT_FAMILIES, save_chat_model

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common.dataset import Example
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.policies.decoding import sample
from capcritic.learner.policies.pretrained.chat_storage import load_chat
from capcritic.learner.policies.pretrained.device_limits import DeviceLimits
from capcritic.learner.policies.teacher_forcing import rescore
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.rollouts.choices import describe_choices
from capcritic.learner.settings import ModelSettings, RlSettings

REFERENCES = {"0": ("a big dog", "a dog"), "1": ("a red cat",)}
PHOTOS = [Image.new("RGB", (40, 50), "red"), Image.new("RGB", (32, 32), "blue")]


@pytest.mark.parametrize(("kind", "static"), [("guided", False), ("guided", True), ("conv", False)])
def test_the_candidates_are_the_likeliest_next_tokens_when_sampled_and_when_rescored(kind, static):
    model = tiny_captioner(kind)
    features = random_features(2)
    state = model.encode(features)
    samples = sample(model, state, 4, static, copies=3, candidate_count=2)
    rescored = rescore(model, state, samples)

    for row, position in samples.mask.nonzero().tolist():
        prefix = samples.tokens[row, :position].tolist()
        next_tokens = range(END, len(model.vocabulary))
        log_probs = [token_log_probs(model, features, row // 3, [*prefix, token])[-1] for token in next_tokens]
        expected = torch.stack(log_probs).topk(2)
        assert torch.equal(samples.candidates.tokens[row, position], END + expected.indices)
        torch.testing.assert_close(samples.candidates.log_probs[row, position], expected.values)
        torch.testing.assert_close(rescored.candidates.log_probs[row, position], expected.values)


def test_the_choices_spell_each_caption_and_list_only_tokens_that_can_be_drawn():
    model = tiny_captioner("guided")
    samples = sample(model, model.encode(random_features(4)), 5, copies=5, candidate_count=100)
    texts, ended = samples.decode(model.vocabulary)
    assert len(set(ended)) == 2

    for choices, text, has_ended in zip(describe_choices(samples, model.vocabulary), texts, ended, strict=True):
        assert "".join(token or "" for token in choices.tokens).strip() == text
        assert (choices.tokens[-1] is None) == has_ended
        for candidates in choices.candidates:
            assert " <unk>" not in dict(candidates)
            assert min(dict(candidates).values()) > 0.01 and sum(dict(candidates).values()) > 0.8


@pytest.fixture
def chat_model(tmp_path):
    folder = save_chat_model(tmp_path, next(iter(CHAT_FAMILIES)))
    settings = ModelSettings(pretrained="any", prompt="a big dog", lora_rank=4, generation_prompt=True)
    return with_trained_adapter(load_chat(str(folder), settings))


def test_a_chat_models_word_pieces_spell_its_captions(chat_model):
    vocabulary = chat_model.captioner.vocabulary
    tokens = vocabulary.encode("a big dog, and dogs running")
    pieces = [vocabulary.added_text(token) for token in tokens if token != END]
    assert "".join(pieces).strip() == vocabulary.decode(tokens)


def step_by_word(captioner, features):
    """Returns the gradient of one RL step with credit by word and a KL penalty."""
    examples = [Example(image, Path(), captions, "train") for image, captions in REFERENCES.items()]
    images = ImageSet(examples, lambda rows: features(rows.tolist()))
    references = prepare_reference_set(REFERENCES, rewards=["chrf"])
    settings = RlSettings(batch_size=2, samples=4, credit="word", kl_weight=0.1, rewards={"chrf": 1})

    captioner.zero_grad()
    torch.manual_seed(0)
    Reinforce(captioner, images, settings, 6, 0, inline_backend(references), references.name).backward(0)
    return torch.cat([weight.grad.flatten() for weight in captioner.parameters() if weight.requires_grad])


def test_a_chat_models_step_by_word_is_the_same_however_little_memory_there_is(chat_model):
    def features(rows):
        return features_of(chat_model, [PHOTOS[row] for row in rows])

    expected = step_by_word(chat_model.captioner, features)
    chat_model.captioner.device_limits = lambda _: DeviceLimits(0, tokens_to_saturate=1, max_tokens=10**9)
    assert (step_by_word(chat_model.captioner, features) - expected).norm() < 1e-4 * expected.norm()


def test_a_captioner_that_rules_tokens_out_with_infinite_logits_gets_a_finite_gradient():
    model = tiny_captioner("conv", "abc")
    with torch.no_grad():
        model.get_buffer("_policy_bias")[-1] = -torch.inf
    all_features = random_features(2)
    gradient = step_by_word(model, lambda rows: {name: tensor[rows] for name, tensor in all_features.items()})
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("kind", ["guided", "conv"])
def test_a_step_by_word_leaves_no_tensor_on_the_wrong_device(kind):
    model = tiny_captioner(kind, "ab")
    all_features = random_features(2)
    with second_device() as device:
        gradient = step_by_word(
            model.to(device), lambda rows: {name: tensor[rows].to(device) for name, tensor in all_features.items()}
        )
        assert gradient.norm().item() > 0
