import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import distributions, every_caption, random_features, tiny_captioner, token_log_probs

from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.beam_search import beam_search
from capcritic.learner.policies.captioner import repeat_rows
from capcritic.learner.policies.decoding import greedy, sample
from capcritic.learner.policies.search_rules import SearchRules
from capcritic.learner.policies.teacher_forcing import rescore
from capcritic.learner.policies.vocabulary import END, UNKNOWN

kinds, seeds = st.sampled_from(sorted(CAPTIONERS)), st.integers(0, 10_000)


@pytest.fixture(scope="module", autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def unpadded(captions):
    return [tuple(row[mask].tolist()) for row, mask in zip(captions.tokens, captions.mask, strict=True)]


@settings(max_examples=40)
@given(kinds, seeds)
def test_beam_1_equals_greedy(kind, seed):
    model = tiny_captioner(kind, seed=seed, sharpness=4)
    state = model.encode(random_features(8))
    for static in (False, True):
        assert torch.equal(beam_search(model, state, 7, 1).tokens, greedy(model, state, 7, static).tokens)


@settings(max_examples=20)
@given(kinds, seeds)
def test_a_beam_wide_enough_finds_the_likeliest_ended_caption(kind, seed):
    model, features = tiny_captioner(kind, "ab", seed, sharpness=5), random_features(3)
    ended = [tokens for tokens in every_caption(model, 4) if tokens[0] != END == tokens[-1]]
    expected = [max(ended, key=lambda tokens: token_log_probs(model, features, row, tokens).sum()) for row in range(3)]
    assert unpadded(beam_search(model, model.encode(features), 4, 50)) == expected


@settings(max_examples=30)
@given(kinds, seeds, st.integers(2, 4))
def test_batched_beam_search_equals_a_plain_one_per_image(kind, seed, width):
    model, features = tiny_captioner(kind, "abcd", seed, sharpness=4), random_features(3)

    def plain(row):
        beams, ended, scores = [()], [], {(): 0}
        for _ in range(4):
            longer = {
                (*beam, token): scores[beam] + log_prob
                for beam in beams
                for token, log_prob in enumerate(distributions(model, features, row, beam)[-1], END)
            }
            scores |= longer
            best = sorted(longer.keys() - {(END,)}, key=scores.get)[-width:]
            ended += [beam for beam in best if beam[-1] == END]
            beams = [beam for beam in best if beam[-1] != END]
        return max(ended or beams, key=scores.get)

    assert unpadded(beam_search(model, model.encode(features), 4, width)) == [plain(row) for row in range(3)]


@settings(max_examples=30)
@given(kinds, seeds)
def test_samples_carry_their_own_log_probs_in_either_loop(kind, seed):
    model, features = tiny_captioner(kind, "abc", seed, sharpness=2), random_features(6)
    drawn = []
    for static in (False, True):
        torch.manual_seed(seed)
        samples = sample(model, model.encode(features), 9, static)
        drawn.append(samples.tokens)
        for row, tokens in enumerate(unpadded(samples)):
            expected = token_log_probs(model, features, row, tokens)
            torch.testing.assert_close(samples.log_probs[row, : len(tokens)], expected)
    assert all(torch.equal(drawn[0], tokens) for tokens in drawn)


def test_finished_captions_are_not_decoded_further():
    model, rows_decoded = tiny_captioner("fc"), []
    model.output.register_forward_hook(lambda module, inputs, logits: rows_decoded.append(len(logits)))
    samples = sample(model, model.encode(random_features(50)), 20)
    assert sum(rows_decoded) == samples.mask.sum() < 50 * 20


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", CAPTIONERS)
@torch.enable_grad()
def test_copies_give_the_samples_and_gradient_of_repeated_rows(kind, static):
    model, features, uniforms = tiny_captioner(kind, "ab", sharpness=2), random_features(3), torch.rand(6, 15, 1)
    shared = sample(model, model.encode(features), 6, static, uniforms, copies=5)
    repeated = repeat_rows(model, model.encode(features), 5)
    with torch.no_grad():
        apart = sample(model, repeated, 6, uniforms=uniforms)
    assert torch.equal(shared.tokens, apart.tokens)
    torch.testing.assert_close(shared.entropies[shared.mask], apart.entropies[apart.mask])
    weights = torch.randn(15, 6) * shared.mask
    # The last two are teacher forcing, with autograd's own sums: of each shared prefix once, and of every token.
    ways = shared, rescore(model, model.encode(features), shared), rescore(model, repeated, apart)
    *gradients, expected = (torch.autograd.grad((weights * way.log_probs).sum(), [*model.parameters()]) for way in ways)
    torch.testing.assert_close(gradients, [expected] * 2, atol=1e-4, rtol=1e-4)


def test_a_prefix_that_an_images_samples_share_is_decoded_once():
    model, rows_decoded = tiny_captioner("fc", "ab"), []
    model.output.register_forward_hook(lambda module, inputs, logits: rows_decoded.append(len(logits)))
    captions = unpadded(sample(model, model.encode(random_features(4)), 8, copies=20))
    prefixes = {(row // 20, tokens[:at]) for row, tokens in enumerate(captions) for at in range(len(tokens))}
    assert sum(rows_decoded) == len(prefixes) < sum(map(len, captions))


def test_samples_follow_the_models_distribution():
    model, features, draws = tiny_captioner("guided", "ab"), random_features(1), 20_000
    samples = sample(model, model.encode(features), 3, copies=draws)
    counts = Counter(unpadded(samples))
    probs = {each: token_log_probs(model, features, 0, each).sum().exp().item() for each in every_caption(model, 3)}
    assert {tokens: counts[tokens] / draws for tokens in probs} == pytest.approx(probs, abs=0.012)
    entropy = -sum(prob * math.log(prob) for prob in probs.values())
    assert samples.entropies[samples.mask].sum().item() / draws == pytest.approx(entropy, rel=0.02)


def test_the_unknown_word_is_never_decoded():
    model = tiny_captioner("fc")
    model.output.bias[UNKNOWN] = 50
    state = model.encode(random_features(100))
    for captions in (sample(model, state, 6), greedy(model, state, 6), beam_search(model, state, 6, 20)):
        assert (captions.tokens != UNKNOWN).all()


def test_a_search_never_gives_an_empty_caption():
    model = tiny_captioner("fc")
    model.output.bias[END] = 50
    state = model.encode(random_features(10))
    for captions in (greedy(model, state, 6), beam_search(model, state, 6, 20)):
        assert captions.mask.sum(1).tolist() == [2] * 10


@settings(max_examples=20)
@given(kinds, seeds)
def test_a_guarded_search_keeps_its_rules(kind, seed):
    model = tiny_captioner(kind, seed=seed, sharpness=2)
    state = model.encode(random_features(3))
    rules = SearchRules(min_length=3, no_repeat=2, never_last=model.vocabulary.words[:1])
    for *words, end in unpadded(beam_search(model, state, 6, 3, rules)):
        pairs = list(pairwise(words))
        assert len(words) >= 3 and words[-1] != END + 1 and end == END
        assert len(set(pairs)) == len(pairs) and all(first != second for first, second in pairs)


@settings(max_examples=20)
@given(kinds, seeds)
def test_a_high_cost_for_unseen_trigrams_gives_a_training_caption(kind, seed):
    model = tiny_captioner(kind, seed=seed)
    vocabulary = model.vocabulary
    captions = [" ".join(pair) for pair in pairwise([*vocabulary.words, vocabulary.words[0]])]
    vocabulary.trigrams = vocabulary.collect_trigrams(captions)
    found = beam_search(model, model.encode(random_features(3)), 6, 2, SearchRules(unseen_cost=100))
    assert set(found.decode(vocabulary)[0]) <= set(captions)
