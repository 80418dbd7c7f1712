"""Checks that any chat model must pass, whichever family it is of."""

from functools import partial

import torch

from capcritic.learner.data.chat_features import compute_chat_features
from capcritic.learner.policies.captions import Captions, join_captions
from capcritic.learner.policies.decoding import draw_uniforms
from capcritic.learner.policies.large_captioner import Part, sample_in_parts
from capcritic.learner.policies.pretrained.chat_vision import select_photos
from capcritic.learner.policies.vocabulary import END

TEMPERATURE = 0.7
COPIES = 4
MAX_LENGTH = 16


def with_trained_adapter(chat_model):
    """Returns the model on the CPU, with an adapter that does something, as a new one does not."""
    chat_model.move(torch.device("cpu"))
    torch.manual_seed(0)
    for name, weight in chat_model.captioner.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return chat_model


def features_of(chat_model, photos):
    return compute_chat_features(chat_model.tower, [chat_model.tower.preprocess(photo) for photo in photos])


def plain_log_probs(model, inputs, vocabulary, tokens, temperature):
    """Returns one caption's log-probabilities from the pixels, by one plain pass with no cache and no padding."""
    ids = torch.tensor([[vocabulary.swap_end(token) for token in tokens]])
    continuations = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": ids * 0}
    continuations["token_type_ids"] = torch.full_like(ids, model.config.model_type == "paligemma")

    whole = dict(inputs)
    for name in continuations.keys() & inputs.keys():
        whole[name] = torch.cat([inputs[name], continuations[name][:, :-1]], dim=1)
    logits = model(**whole).logits[0, inputs["input_ids"].shape[1] - 1 :] / temperature
    return logits.index_fill(1, torch.tensor(vocabulary.banned_ids), -1e9).log_softmax(1).gather(1, ids.T)[:, 0]


def take_gradient(captioner):
    """Returns the gradient of all trained weights as one vector, and clears it."""
    gradient = torch.cat([weight.grad.flatten() for weight in captioner.parameters() if weight.grad is not None])
    captioner.zero_grad()
    return gradient


def assert_parts_give_the_plain_gradient(chat_model, photos):
    """Compares the sampler, and whole and split batches with and without checkpointing, with the plain pass."""
    captioner = chat_model.captioner
    features = features_of(chat_model, photos)
    uniforms = draw_uniforms(captioner, len(photos) * COPIES, MAX_LENGTH)
    uniforms[:5, 1] = uniforms[:5, 0]  # Two captions begin alike.
    (samples,) = sample_in_parts(captioner, features, uniforms, copies=COPIES, temperature=TEMPERATURE)

    # Some captions are cut short, so that there is padding.
    tokens = join_captions([samples]).tokens.clone()
    tokens[2, 0:] = END
    tokens[COPIES + 1, 3:] = END
    tokens[-1, 9:] = END
    captions = Captions(tokens)
    advantages = torch.randn(tokens.shape) * captions.mask

    expected = torch.zeros(tokens.shape)
    for row, (caption, mask) in enumerate(zip(tokens, captions.mask, strict=True)):
        inputs = chat_model.tower.preprocess(photos[row // COPIES])
        log_probs = plain_log_probs(captioner.model, inputs, captioner.vocabulary, caption[mask].tolist(), TEMPERATURE)
        (log_probs * advantages[row, mask]).sum().backward()
        expected[row, mask] = log_probs.detach()
    expected_gradient = take_gradient(captioner)

    # The tolerances allow for the image features, which we keep in float16.
    was_sampled = captions.mask & (tokens == samples.tokens)
    torch.testing.assert_close(samples.log_probs[was_sampled], expected[was_sampled], atol=0.02, rtol=0)

    halves = [slice(start, start + COPIES // 2) for start in range(0, len(tokens), COPIES // 2)]
    gradients = []
    for is_checkpointed in (False, True):
        whole_batch = [Part(features, slice(None), COPIES, is_checkpointed)]
        split_batch = [
            Part(select_photos(features, range(index // 2, index // 2 + 1)), rows, COPIES // 2, is_checkpointed)
            for index, rows in enumerate(halves)
        ]
        for parts in (whole_batch, split_batch):
            for part in parts:
                policy = partial(captioner.policy, temperature=TEMPERATURE)
                log_probs = captioner.token_log_probs(part, Captions(tokens[part.captions]), policy)
                torch.testing.assert_close(log_probs.detach(), expected[part.captions], atol=0.02, rtol=0)
                (log_probs * advantages[part.captions]).sum().backward()
            gradients.append(take_gradient(captioner))

    assert (gradients[0] - expected_gradient).norm() < 0.01 * expected_gradient.norm()
    for gradient in gradients[1:]:
        assert (gradient - gradients[0]).norm() < 1e-4 * gradients[0].norm()
