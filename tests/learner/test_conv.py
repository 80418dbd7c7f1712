import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import SIZES, random_features
from torch.nn import functional

from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.conv import KERNEL_SIZE, LAYER_COUNT
from capcritic.learner.policies.teacher_forcing import teacher_forced_logits
from capcritic.learner.policies.vocabulary import END, Vocabulary
from capcritic.learner.settings import ModelSettings

STREAMS = ["global", "objects", "both"]
LENGTH = 26  # Beyond the 21 tokens that five layers of five reach back.


def conv(streams, seed=0):
    torch.manual_seed(seed)
    model = ModelSettings(kind="conv", streams=streams, hidden_size=8, embedding_size=6)
    return model.build(Vocabulary(list("abcdef")), {source: SIZES[source] for source in model.sources}).double().eval()


def doubled(features):
    return {name: tensor if name.endswith("mask") else tensor.double() for name, tensor in features.items()}


def all_logits(model, state, inputs):
    return model(state, inputs, torch.ones_like(inputs, dtype=torch.bool)).unflatten(0, inputs.shape)


@settings(max_examples=30)
@given(st.sampled_from(STREAMS), st.integers(0, LENGTH - 1), st.integers(0, 1000))
def test_no_word_sees_a_later_word(streams, position, seed):
    model = conv(streams, seed)
    state, inputs = model.encode(doubled(random_features(3))), torch.randint(2, 5, (3, LENGTH))
    changed = inputs + 3 * (torch.arange(LENGTH) >= position)
    before, after = all_logits(model, state, inputs), all_logits(model, state, changed)
    assert torch.equal(before[:, :position], after[:, :position])
    assert (before[:, position] != after[:, position]).all()


@pytest.mark.parametrize("streams", STREAMS)
def test_cached_decoding_equals_the_full_pass_while_rows_are_reordered(streams):
    model = conv(streams)
    state, inputs = model.encode(doubled(random_features(4))), torch.randint(2, 8, (4, LENGTH))
    expected, rows = all_logits(model, state, inputs), torch.arange(4)
    sizes = {name: tensor.shape[1:] for name, tensor in state.items()}
    for position in range(LENGTH):
        logits, state = model.step(state, inputs[rows, position])
        torch.testing.assert_close(logits, expected[rows, position])
        order = torch.randperm(4)
        state, rows = model.select(state, order), rows[order]
    assert {name: tensor.shape[1:] for name, tensor in state.items()} == sizes, "a step's work must not grow"


def test_it_is_the_published_architecture():
    model, features, inputs = conv("both"), doubled(random_features(1)), torch.randint(2, 8, (1, 9))
    half, heads = math.sqrt(0.5), []
    for stream in model.streams:
        given = features[stream.name][0]
        words, regions = stream.word(stream.embedding(inputs[0])), stream.regions(given)
        hidden = torch.cat([words, stream.image(given.mean(0)).relu().expand_as(words)], dim=1)
        assert len(stream.layers) == LAYER_COUNT == KERNEL_SIZE == 5
        for layer in stream.layers:
            kernel = layer.convolution.weight.unflatten(1, (KERNEL_SIZE, -1)).transpose(1, 2)
            convolved = functional.conv1d(hidden.T, kernel, layer.convolution.bias, padding=KERNEL_SIZE - 1)[:, :9].T
            gated = convolved[:, :8] * convolved[:, 8:].sigmoid()
            attended = functional.scaled_dot_product_attention((layer.query(gated) + words) * half, regions, regions)
            hidden = ((gated + layer.attended(attended)) * half + layer.shortcut(hidden)) * half
        heads.append(stream.head(hidden))
    torch.testing.assert_close(all_logits(model, model.encode(features), inputs)[0], model.output(torch.cat(heads, 1)))


@pytest.mark.parametrize("streams", STREAMS)
@pytest.mark.parametrize("name", ["grid", "objects"])
def test_a_model_reads_its_own_streams_and_no_padding(streams, name):
    model, features = conv(streams), doubled(random_features(2))
    features[f"{name}_mask"][0, 2:] = False

    def logits_after_changing(region):
        changed = features | {name: features[name].clone()}
        if region is not None:
            changed[name][0, region] += 5
        return teacher_forced_logits(model, model.encode(changed), Captions(torch.tensor([[2, 3, END], [4, END, END]])))

    assert torch.equal(logits_after_changing(3), logits_after_changing(None))
    is_read = streams in ("both", {"grid": "global"}.get(name, name))
    assert torch.equal(logits_after_changing(1), logits_after_changing(None)) != is_read
