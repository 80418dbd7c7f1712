import random

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from oracle import pycocoevalcap_cider

from capcritic.common.readers.examples import read_examples
from capcritic.common.tokenizer import spaced_tokens
from capcritic.reward_server.rewards.cider import build_index, cider_d
from capcritic.reward_server.sets.caption_set import CaptionSet

# Few words, so that repeats, clipping and shared n-grams are common.
WORDS = ["a", "dog", "runs", "on", "grass", "é", "犬"]
sentences = st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join)
candidates = st.lists(st.sampled_from([*WORDS, "new", "unseen"]), max_size=30).map(" ".join)
corpora = st.lists(
    st.tuples(st.lists(sentences, min_size=1, max_size=4), candidates, st.booleans()), min_size=1, max_size=6
)

REFERENCES = [["a dog runs with a ball", "a zebu stands"], ["a cat sits on a mat"], ["two birds fly away"]]


def ours(references, captions, ended=None, end_token=False, images=None):
    ended = np.array([True] * len(captions) if ended is None else ended)
    images = np.arange(len(captions)) if images is None else np.array(images)
    return cider_d(build_index(CaptionSet((), references, tokenizer="whitespace")), images, captions, ended, end_token)


@given(corpora)
def test_equals_pycocoevalcap(corpus):
    references, captions, ended = zip(*corpus, strict=True)
    assume(any(map(any, references)))  # pycocoevalcap fails on a corpus without a word.
    assert ours(references, captions, ended) == pytest.approx(pycocoevalcap_cider(references, captions), abs=1e-9)


@given(corpora)
def test_the_end_token_is_one_more_word_on_references_and_ended_captions(corpus):
    references, captions, ended = zip(*corpus, strict=True)
    expected = pycocoevalcap_cider(
        [[f"{text} <end>" for text in texts] for texts in references],
        [f"{text} <end>" if did_end else text for text, did_end in zip(captions, ended, strict=True)],
    )
    assert ours(references, captions, ended, end_token=True) == pytest.approx(expected, abs=1e-9)


@given(corpora)
def test_a_caption_scores_exactly_the_same_alone(corpus):
    references, captions, _ = zip(*corpus, strict=True)
    alone = [ours(references, [caption], images=[image])[0] for image, caption in enumerate(captions)]
    assert alone == ours(references, captions).tolist()


def test_equals_pycocoevalcap_on_flickr8k(flickr8k):
    examples = [each for each in read_examples(flickr8k) if each.split == "val"]
    tokenized = [[*map(spaced_tokens, each.captions)] for each in examples]
    references, captions = [texts[1:] for texts in tokenized], [texts[0] for texts in tokenized]
    expected = pycocoevalcap_cider(references, captions)
    assert expected.mean() > 0.5
    assert ours(references, captions) == pytest.approx(expected, abs=1e-9)


def test_equals_pycocoevalcap_on_long_captions():
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(40)}" for _ in range(3000)) for _ in range(6)]
    references, captions = [[text] for text in texts[:3]], texts[3:]
    assert ours(references, captions) == pytest.approx(pycocoevalcap_cider(references, captions), abs=1e-9)


def test_the_end_token_removes_the_gain_from_a_dangling_ending():
    captions = ["a dog runs with a", "a dog runs with a ball"]
    plain = ours(REFERENCES, captions, images=[0, 0])
    with_end = ours(REFERENCES, captions, images=[0, 0], end_token=True)
    assert with_end[0] / with_end[1] < 0.9 * plain[0] / plain[1]


def test_rare_words_match_only_themselves():
    assert (ours(REFERENCES, ["zebu", "okapi", "<unk>"], images=[0, 0, 0]) > 0).tolist() == [True, False, False]


def test_a_caption_cannot_spell_the_end_token():
    captions = ["with a ball", "with a ball <end>", "with a ball \x00"]
    scores = ours(REFERENCES, captions, ended=[True, False, False], end_token=True, images=[0, 0, 0])
    assert scores[0] > scores[1:].max()
