"""Advantages by word: their values, what a request must hold for them, and that every interface gives the same ones.

tests/learner/test_estimator.py shows that the gradient from them is unbiased.
"""

import random

import pytest

import capcritic
from capcritic.common.errors import CapcriticError
from capcritic.common.messages import ScoreRequest
from capcritic.common.token_choices import MAX_PREFIX_CHARACTERS
from capcritic.reward_server.http import limits
from capcritic.reward_server.rewards.traits import Traits

REFERENCES = {1: ["a dog runs on grass", "a brown dog runs"], 2: ["a cat sits"], 3: ["two birds fly"]}
BY_WORD = {"baseline": "leave-one-out", "credit": "word"}


def choices_for(caption, candidates=((" dog", 0.5), (" cat", 0.25))):
    tokens = [*(f" {word}" for word in caption.split()), None]
    is_candidate = [token in dict(candidates) for token in tokens]
    return {"tokens": tokens, "candidates": [candidates] * len(tokens), "is_candidate": is_candidate}


def by_word(scorer, captions, choices=None, image_ids=None):
    choices = choices or [choices_for(caption) for caption in captions]
    image_ids = image_ids or [1] * len(captions)
    return scorer.details(captions, image_ids=image_ids, ended=[True] * len(captions), choices=choices, **BY_WORD)


class Animals(capcritic.Reward):
    """Pays 1 for each dog, and 2 for each bird."""

    traits = Traits(scores_prefixes=True)

    def score(self, batch, state):
        return [caption.count("dog") + 2 * caption.count("bird") for caption in batch.captions]


def length(captions):
    return [len(caption.split()) for caption in captions]


def test_the_advantages_of_an_example_that_is_worked_by_hand():
    details = by_word(capcritic.Scorer(rewards=Animals), ["dog bird", "cat"])

    # Each position expects 0.5 from its candidates. The bird is no candidate, so its gain of 2 is a sample.
    # After each position, the first caption gains 3, 0.5 and 0 more, and the second one 0.5 and 0.
    assert details.candidate_advantages == [[[1, 0]] * 3, [[1, 0]] * 2]
    assert details.token_advantages == [[3 - 0.5, 2 + 0.5 - 0, 0], [0.5 - 3, 0 - 0.5]]
    assert details.advantages == [3, -3]


def test_a_reward_that_scores_no_prefixes_adds_its_captions_advantage_to_every_token():
    captions = ["a dog runs", "a cat", "dog"]
    alone = by_word(capcritic.Scorer(REFERENCES, rewards="cider"), captions)
    mixed = by_word(capcritic.Scorer(REFERENCES, rewards={"cider": 1, length: 2}), captions)

    assert mixed.candidate_advantages == alone.candidate_advantages
    for row, length_advantage in enumerate([3, 0, -3]):
        assert mixed.token_advantages[row] == pytest.approx(
            [value + length_advantage for value in alone.token_advantages[row]]
        )


@pytest.mark.parametrize("reward", ["cider", "bleu_1", "rouge_l", "chrf"])
def test_the_true_word_gains_more_than_the_false_one_also_when_it_comes_in_pieces(reward):
    pieces = {
        "tokens": ["A", " do", "g", None],
        "candidates": [[], [(" dog", 0.5), (" cat", 0.5)], [("g", 0.5), ("ve", 0.5)], []],
        "is_candidate": [False, False, True, False],
    }
    details = by_word(capcritic.Scorer(REFERENCES, rewards=reward), ["A dog"] * 2, [pieces] * 2)
    _, (dog, cat), (completes_dog, completes_dove), _ = details.candidate_advantages[0]
    assert dog > cat and completes_dog > completes_dove


def test_an_images_advantages_do_not_depend_on_the_other_images_or_on_the_order():
    rng = random.Random(0)
    scorer = capcritic.Scorer(REFERENCES)
    words = "a dog cat runs sits on two birds".split()
    for _ in range(20):
        image_ids = rng.sample([1, 2, 3] * 3, 9)
        captions = [" ".join(rng.choices(words, k=rng.randint(0, 6))) for _ in image_ids]
        together = by_word(scorer, captions, image_ids=image_ids)

        rows = [row for row, image_id in enumerate(image_ids) if image_id == 2]
        alone = by_word(scorer, [captions[row] for row in rows], image_ids=[2] * 3)
        assert alone.token_advantages == [together.token_advantages[row] for row in rows]
        assert alone.candidate_advantages == [together.candidate_advantages[row] for row in rows]


def test_late_tokens_share_one_advantage_so_that_the_work_does_not_grow_with_the_square_of_the_length():
    details = by_word(capcritic.Scorer(rewards=Animals), ["cat " * 200 + "bird", "cat"])
    credited = MAX_PREFIX_CHARACTERS // len(" cat") + 1
    assert details.candidate_advantages[0] == [[1, 0]] * credited + [[0, 0]] * (202 - credited)
    assert details.token_advantages[0][credited - 1 :] == [2] * (203 - credited)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [" a", None]}, "one entry for each token"),
        ({"tokens": [None, " a", None]}, "only the last token"),
        ({"tokens": ["x" * 101, " dog", None]}, "at most 100 characters"),
        ({"is_candidate": [True] * 3}, "token 0 is marked as a candidate"),
        ({"candidates": [[(" dog", 0.9), (" cat", 0.9)]] * 3}, "add up to more than 1"),
        ({"candidates": [[(" dog", -0.7)]] * 3}, "greater than or equal to 0"),
        ({"candidates": [[(" dog", 0)] * 33] * 3}, "at most 32 items"),
    ],
)
def test_wrong_choices_are_an_error_that_names_them(change, message):
    with pytest.raises(CapcriticError, match=f"choices.*{message}"):
        by_word(capcritic.Scorer(REFERENCES), ["a dog"] * 2, [choices_for("a dog") | change] * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"choices": None}, "needs the choices"),
        ({"baseline": "group"}, "leave-one-out"),
        ({"credit": None}, "only credit"),
    ],
)
def test_the_credit_its_baseline_and_the_choices_go_together(change, message):
    keywords = {"image_ids": [1, 1], "choices": [choices_for("a dog")] * 2, **BY_WORD}
    with pytest.raises(CapcriticError, match=message):
        capcritic.Scorer(REFERENCES).details(["a dog"] * 2, **keywords | change)


def test_a_service_gives_the_same_advantages_and_a_scorer_splits_what_is_over_its_limit(
    client, service, references_file
):
    candidates = [(" dog", 0.5), *((f" w{number}", 0.01) for number in range(31))]
    captions = ["a dog " * 40, "the cat sits"] * 40
    choices = [choices_for(caption, candidates) for caption in captions]
    references = [[f"a dog number {row // 2}"] for row in range(len(captions))]
    keywords = {"references": references, "choices": choices, **BY_WORD}

    local = capcritic.Scorer(references_file).details(captions, **keywords)
    remote = capcritic.Scorer(service.url).details(captions, **keywords)
    assert remote.token_advantages == local.token_advantages
    assert remote.candidate_advantages == local.candidate_advantages

    item = {"references": references[0], "captions": captions, "choices": choices}
    with pytest.raises(CapcriticError, match=f"the limit is {limits.MAX_CONTINUATIONS_PER_REQUEST:,}"):
        client.score([item], **BY_WORD)


def test_prefixes_do_not_count_as_texts_for_models():
    captions = ["a dog " * 20] * 2
    item = {"references": ["a dog"], "captions": captions, "choices": [choices_for(caption) for caption in captions]}
    assert limits.check_workload(ScoreRequest(items=[item], **BY_WORD), {}).texts == 3
