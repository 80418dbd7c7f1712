"""Advantages by clause: how the rewards' spans become them, and how they reach each token."""

import random
from itertools import pairwise

import pytest
import torch

import capcritic
from capcritic.common.errors import CapcriticError
from capcritic.learner.policies.vocabulary import END, Vocabulary
from capcritic.learner.rollouts.credit import spread_over_tokens
from capcritic.learner.rollouts.rollout import Rollout
from capcritic.reward_server.scoring.clause_credit import clause_advantages

CAPTIONS = ["A dog runs by a cat today", "A dog and a ball"]
KEYWORDS = {"image_ids": [1, 1], "columns": {"objects": [["dog", "ball"]] * 2}, "credit": "clause"}


def length(captions):
    return [len(caption.split()) for caption in captions]


@pytest.fixture
def chair(tmp_path):
    (tmp_path / "synonyms.txt").write_text("dog\ncat\nball\n")
    return {"synonyms": tmp_path / "synonyms.txt"}


def as_texts(captions, details):
    pairs = zip(captions, details.span_advantages, strict=True)
    return [[(caption[start:end], value) for start, end, value in stretches] for caption, stretches in pairs]


def test_a_clause_gets_its_own_weighted_credit_on_top_of_its_captions_advantage(chair):
    scorer = capcritic.Scorer(rewards={"chair": 2}, chair=chair)
    details = scorer.details(CAPTIONS, baseline="leave-one-out", **KEYWORDS)
    assert details.advantages == [-2, 2]
    assert as_texts(CAPTIONS, details) == [
        [("A dog", -1), (" runs by a cat", -3), (" today", -2)],
        [("A dog", 3), (" and a ball", 3), ("", 2)],
    ]


def test_it_mixes_with_a_reward_that_has_no_spans_and_with_a_baseline_caption(chair):
    scorer = capcritic.Scorer(rewards=["chair", length], chair=chair)
    first, second = as_texts(CAPTIONS, scorer.details(CAPTIONS, baseline_captions=["A cat"] * 2, **KEYWORDS))
    assert first == [("A dog", 6), (" runs by a cat", 5), (" today", 5.5)]
    assert second[-1] == ("", 4.5)


@pytest.mark.parametrize(
    ("completion", "first_clause", "second_clause"),
    [
        ("<think>A dog and a cat?</think>A dog and a cat", "<think>A dog and a cat?</think>A dog", " and a cat"),
        ("A **dog** and a *cat*.", "A **dog", "** and a *cat"),
        ('{"caption": "A \\"dog\\" and\\na cat"}', '{"caption": "A \\"dog', '\\" and\\na cat'),
    ],
)
def test_the_offsets_are_those_of_the_text_that_was_sent(chair, completion, first_clause, second_clause):
    scorer = capcritic.Scorer(rewards="chair", chair=chair, filler_penalty="*" in completion)
    stretches, _ = as_texts([completion] * 2, scorer.details([completion] * 2, baseline="leave-one-out", **KEYWORDS))
    assert stretches[:2] == [(first_clause, 0.5), (second_clause, -0.5)]


def test_it_needs_a_baseline_and_is_given_only_on_request(chair):
    scorer = capcritic.Scorer(rewards="chair", chair=chair)
    with pytest.raises(CapcriticError, match="needs a baseline"):
        scorer.details(CAPTIONS, **KEYWORDS)
    assert scorer.details(CAPTIONS, baseline="group", **KEYWORDS | {"credit": None}).span_advantages is None


def test_each_character_gets_the_credit_of_each_rewards_next_span():
    rng = random.Random(0)
    text = "x" * 20
    for _ in range(300):
        by_reward = []
        for _ in range(rng.randint(0, 3)):
            ends = [rng.randint(0, len(text)) for _ in range(rng.randint(0, 4))]
            by_reward.append((rng.uniform(-2, 2), [(rng.randint(0, end), end, rng.uniform(-1, 1)) for end in ends]))

        stretches = clause_advantages(text, text, by_reward, caption_advantage=0.25)
        assert (stretches[0][0], stretches[-1][1], stretches[-1][2]) == (0, len(text), 0.25)
        assert all(earlier[1] == later[0] for earlier, later in pairwise(stretches))
        for start, end, advantage in stretches:
            for position in range(start, end):
                expected = 0.25
                for weight, spans in by_reward:
                    next_end = min((span_end for _, span_end, _ in spans if span_end > position), default=None)
                    expected += weight * sum(credit for _, span_end, credit in spans if span_end == next_end)
                assert advantage == pytest.approx(expected)


def test_a_token_takes_its_clauses_advantage_and_the_end_token_the_last_one():
    vocabulary = Vocabulary(["a", "dog", "cat"], "simple")
    texts = ["a dog a cat", "a cat"]
    tokens = torch.tensor([vocabulary.encode(texts[0]), [*vocabulary.encode(texts[1]), END, END]])
    mask = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])
    zeros = torch.zeros(tokens.shape)
    rollout = Rollout(tokens, mask, texts, vocabulary, log_probs=zeros, sampler_log_probs=zeros, entropies=zeros)

    stretches = [[(0, 5, 1.0), (5, 11, -1.0), (11, 11, 0.5)], [(0, 5, 2.0)]]
    assert spread_over_tokens(stretches, rollout).tolist() == [[1, 1, -1, -1, 0.5], [2, 2, 2, 0, 0]]
