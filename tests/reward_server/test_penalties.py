import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.corpus import prepare_reference_set
from capcritic.common.messages import ScoreRequest
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.scoring.answers import score


def penalties(name, captions, tokenizer="ptb", **options):
    references, items = (
        prepare_reference_set({"0": ["x"]}, tokenizer, [name]),
        [{"image_id": "0", "captions": captions}],
    )
    request = ScoreRequest(items=items, reference_set=None, rewards={name: 1}, **options)
    return score(request, references, NO_MODELS).items[0].rewards


def test_endings():
    assert penalties("ending_penalty", ["A dog with a.", "A dog runs", "", "..."]) == [-1, 0, -1, -1]
    german = ["Ein Hund mit einem", "a dog with a"]
    assert penalties("ending_penalty", german, bad_endings=["Einem", "?"]) == [-1, 0]
    assert penalties("ending_penalty", ["一只狗正在", "一只狗在"], "unicode", bad_endings=["正在"]) == [-1, 0]
    assert penalties("ending_penalty", ["a dog with"], bad_endings=[]) == [0]


def test_repetition():
    captions = ["a man and a woman", "dog", "dog dog", "a dog, a dog, a dog", ""]
    assert penalties("repetition_penalty", captions) == pytest.approx([0, 0, -1, -3 / 5, -1])


@given(st.lists(st.sampled_from(["red", "dog", "runs", "far"]), min_size=2, max_size=12).map(" ".join))
def test_saying_it_twice_never_does_better(caption):
    once, twice = penalties("repetition_penalty", [caption, f"{caption} {caption}"])
    assert -1 <= twice <= once <= 0 and twice < 0
