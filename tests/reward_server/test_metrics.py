"""BLEU, ROUGE-L and chrF against their peers, as scores and as rewards."""

import random

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from oracle import pycocoevalcap_scores

import capcritic
from benchmarks.corpus import prepare_reference_set
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.scoring.answers import score

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")

WORDS = ["a", "Dog", "dog", "runs", "on", "é", "犬", "\x01"]
sentences = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)
corpora = st.lists(
    st.tuples(st.lists(sentences, min_size=1, max_size=4), sentences | st.just("")), min_size=1, max_size=6
)
# Random words may look like a file that is misread, and CIDEr is refused where all references are the same.
AS_THEY_ARE = {"tokenizer": "whitespace", "reference_separator": "none"}
varied = corpora.filter(lambda corpus: len({tuple(sorted(texts)) for texts, _ in corpus}) > 1)
KEYS = {"cider": "CIDEr", "rouge_l": "ROUGE_L", "chrf": "chrF"} | {f"bleu_{n}": f"Bleu_{n}" for n in range(1, 5)}


def assert_equals_pycocoevalcap(references, captions):
    ours = capcritic.evaluate(captions, references, **AS_THEY_ARE)
    for key, (corpus, images) in pycocoevalcap_scores(references, captions).items():
        assert ours.scores[key] == pytest.approx(corpus, abs=1e-12), key
        assert [each[key] for each in ours.per_image.values()] == pytest.approx(list(images), abs=1e-12), key


def rewards(references, captions, ended=True, **options):
    known = prepare_reference_set({str(n): texts for n, texts in enumerate(references)}, "whitespace", [*KEYS])
    items = [ScoreItem(image_id=str(n), captions=[text], ended=[ended]) for n, text in enumerate(captions)]
    options = {"rewards": dict.fromkeys(KEYS, 1.0)} | options
    return score(ScoreRequest(items=items, reference_set=known.name, **options), known, NO_MODELS).items


@given(varied)
def test_equal_pycocoevalcap(corpus):
    assert_equals_pycocoevalcap(*zip(*corpus, strict=True))


def test_equal_pycocoevalcap_on_long_captions():
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(12)}" for _ in range(size)) for size in (61, 62, 63, 124, 125, 600)]
    assert_equals_pycocoevalcap([[text, texts[0]] for text in texts[::-1]], texts[1:] + texts[:1])


@given(corpora)
def test_chrf_equals_sacrebleu(corpus):
    references, captions = zip(*corpus, strict=True)
    ours = capcritic.evaluate(captions, references, metrics="chrf", **AS_THEY_ARE)
    streams = [[texts[n] if n < len(texts) else None for texts in references] for n in range(4)]
    assert ours.scores["chrF"] == pytest.approx(sacrebleu.corpus_chrf(captions, streams).score / 100, abs=1e-12)
    expected = [sacrebleu.sentence_chrf(caption, texts).score / 100 for texts, caption in corpus]
    assert [each["chrF"] for each in ours.per_image.values()] == pytest.approx(expected, abs=1e-12)


def test_chrf_teaches_where_cider_cannot():
    references = [["Ein brauner Hund läuft"], ["Zwei Kinder spielen"]]
    near, far = (rewards(references, [text])[0].components for text in ("Braune Hunde laufen", "Das Auto parkt"))
    assert near["cider"] == far["cider"] == [0]
    assert near["chrf"][0] > 2 * far["chrf"][0]


@given(varied)
def test_a_reward_is_the_images_score(corpus):
    references, captions = zip(*corpus, strict=True)
    scores = capcritic.evaluate(captions, references, metrics=["bleu", "rouge", "cider", "chrf"], **AS_THEY_ARE)
    for item, expected in zip(rewards(references, captions), scores.per_image.values(), strict=True):
        assert {KEYS[name]: value for name, (value,) in item.components.items()} == pytest.approx(expected, abs=1e-12)


@given(corpora, st.booleans())
def test_the_end_token_is_one_more_word_or_character(corpus, ended):
    references, captions = zip(*corpus, strict=True)
    spelt = rewards(
        [[f"{text} $" for text in texts] for texts in references],
        [f"{text} $" if ended and text else text for text in captions],
    )
    for item, expected in zip(rewards(references, captions, ended, end_token=True), spelt, strict=True):
        assert item.rewards == pytest.approx(expected.rewards, abs=1e-12)


@pytest.mark.parametrize("end_token", [False, True])
def test_an_empty_caption_earns_nothing(end_token):
    assert rewards([["a", ""], ["b"]], ["", " "], end_token=end_token)[0].rewards == [0]


def test_rewards_mix_by_weight():
    (item,) = rewards([["a dog runs on"], ["b"]], ["a dog runs"], rewards={"bleu": 0.5, "chrf": 2, "rouge": 1})
    parts = {name: value for name, (value,) in item.components.items()}
    assert item.rewards == [pytest.approx(0.5 * parts["bleu"] + 2 * parts["chrf"] + parts["rouge"])]
    assert min(parts.values()) > 0
