import pytest
import torch
from tiny import random_features, tiny_captioner

from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.teacher_forcing import teacher_forced_logits
from capcritic.learner.policies.vocabulary import END, UNKNOWN, Vocabulary

TOKENS = torch.tensor([[2, 3, END, END, END], [4, UNKNOWN, 6, 7, 2], [END] * 5, [5, 5, 5, END, END]])


@pytest.mark.parametrize("kind", CAPTIONERS)
def test_step_equals_forward(kind):
    model, captions = tiny_captioner(kind, sharpness=3), Captions(TOKENS)
    first = state = model.encode(random_features(4))
    previous, stepped = torch.full((4,), END), []
    for tokens in TOKENS.T:
        logits, state = model.step(state, previous)
        stepped.append(logits)
        previous = tokens
    assert captions.mask.sum(1).tolist() == [3, 5, 1, 4]
    torch.testing.assert_close(teacher_forced_logits(model, first, captions), torch.stack(stepped, 1)[captions.mask])


def test_fc_is_an_lstm_that_reads_the_image_before_the_start_token():
    model, features = tiny_captioner("fc"), random_features(1)
    lstm = torch.nn.LSTM(6, 8)
    order = torch.arange(32).view(4, 8)[[0, 1, 3, 2]].flatten()  # torch puts the cell input before the output gate.
    lstm.load_state_dict(
        {
            "weight_ih_l0": model.input_gates.weight[order],
            "weight_hh_l0": model.hidden_gates.weight[order],
            "bias_ih_l0": model.input_gates.bias[order],
            "bias_hh_l0": torch.zeros(32),
        }
    )
    inputs = torch.cat([model.image(features["pooled"]), model.embedding(torch.tensor([END, 2, 3]))])
    expected = model.output(lstm(inputs)[0][1:])
    torch.testing.assert_close(teacher_forced_logits(model, model.encode(features), Captions(TOKENS[:1])), expected)


def test_att2in_feeds_the_attended_vector_to_a_maxout_cell_input_only():
    model, features = tiny_captioner("att"), random_features(1)
    hidden, cell, word = torch.randn(8), torch.randn(8), torch.tensor([3])
    regions = model.image(features["grid"][0])
    scores = model.attention_score(torch.tanh(model.attention_keys(regions) + model.attention_query(hidden)))
    attended = (scores.softmax(0) * regions).sum(0)
    sums = (model.input_gates(model.embedding(word)[0]) + model.hidden_gates(hidden)).view(5, 8)
    write, keep, read = sums[:3].sigmoid()
    new_cell = keep * cell + write * (sums[3:] + model.attended_cell_input(attended).view(2, 8)).amax(0)

    logits, _ = model.step(model.encode(features) | {"hidden": hidden[None], "cell": cell[None]}, word)
    torch.testing.assert_close(logits[0], model.output(read * new_cell.tanh()))


@pytest.mark.parametrize("kind", ["att", "attentive"])
def test_masked_regions_change_nothing(kind):
    model, padded = tiny_captioner(kind), random_features(4, regions=6)
    padded["grid_mask"][:, 4:] = False
    unpadded = {name: padded[name][:, :4] for name in ("grid", "grid_mask")}
    torch.testing.assert_close(
        *(teacher_forced_logits(model, model.encode(f), Captions(TOKENS)) for f in (padded, unpadded))
    )


def test_vocabulary_drops_rare_words():
    vocabulary = Vocabulary.from_captions(["A dog.", "a dog runs", "a zebu"], min_count=2)
    assert vocabulary.words == ["a", "dog"]
    assert vocabulary.encode("a zebu dog") == [2, UNKNOWN, 3, END]
    assert vocabulary.decode([2, 3, END, END]) == "a dog"
