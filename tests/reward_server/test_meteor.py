"""METEOR against pycocoevalcap's jar."""

import json
import random
import subprocess

import pytest
from oracle import needs_java
from pycocoevalcap.meteor.meteor import Meteor
from vlm_text import vlm_captions

import capcritic
from capcritic import compat
from capcritic.common.errors import DataError
from capcritic.common.files import default_cache
from capcritic.common.tokenizer import spaced_tokens_batch
from capcritic.reward_server.rewards.english import pycocoevalcap_folder, require_english
from capcritic.reward_server.rewards.meteor import alignment
from capcritic.reward_server.rewards.meteor.language import english
from capcritic.reward_server.rewards.meteor.paraphrases import load_paraphrases

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
# Stems, irregular forms, synonyms and phrases of one another, so that matches of every kind compete.
RIVALS = """a an the two 2 of in on at to is are man men male guy child children kid kids dog dogs run runs running ran
sit sits sitting seated big large larger huge couch sofa next beside close near front top number lot many several
people persons photo picture image bike bicycle biking ski skis skiing skies leaves left leaf lying lies lie""".split()


@pytest.fixture(scope="module")
def jar():
    return Meteor()


def assert_equal_to_the_jars(jar, captions, references):
    res, gts = {n: [text] for n, text in enumerate(captions)}, {n: list(own) for n, own in enumerate(references)}
    (corpus, images), (ours, by_image) = jar.compute_score(gts, res), compat.Meteor().compute_score(gts, res)
    assert by_image == pytest.approx(images, abs=1e-12) and ours == pytest.approx(corpus, abs=1e-12)
    return images


@pytest.mark.system
@needs_java
def test_on_text_as_models_write_it(jar):
    texts = spaced_tokens_batch([text.replace("|", "") for text in vlm_captions(90)], "ptb")
    references = [*zip(texts[30:60], texts[60:], strict=True), texts[:2], texts[:2]]
    assert assert_equal_to_the_jars(jar, [*texts[:30], texts[0], ""], references)[-2:] == [1, 0]


@needs_java
def test_where_matches_compete_and_the_beam_overflows(jar):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(RIVALS, k=rng.choice([1, 3, 10, 10, 30, 140]))) for _ in range(900)]
    assert_equal_to_the_jars(jar, texts[:300], zip(texts[300:600], texts[600:], strict=True))


@needs_java
def test_on_real_captions(jar, coco):
    by_image = {}
    for row in json.loads(coco.read_text())["annotations"]:
        by_image.setdefault(row["image_id"], []).append(row["caption"])
    images = [spaced_tokens_batch(texts, "ptb") for texts in [*by_image.values()][:600]]
    assert_equal_to_the_jars(jar, [own[0] for own in images], [own[1:] for own in images])


@needs_java
def test_words_are_split_as_the_jar_splits_them():
    rng, pieces = (
        random.Random(0),
        [*"ab Z5 s. ..,,--''`\"/&é中\xd7ж\u2019\u201c\u2013\xa0", "Mr", "No", "vs", "i.e", "pp"],
    )
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(3000)]
    command = ["java", "-Dfile.encoding=UTF-8", "-cp", pycocoevalcap_folder("meteor") / "meteor-1.5.jar"]
    command += ["edu.cmu.meteor.util.Normalizer", "english", "true"]
    split = subprocess.run(command, input="\n".join([*texts, ""]), capture_output=True, encoding="utf-8").stdout
    pairs = zip(texts, split.lower().split("\n")[:-1], strict=True)
    assert [(text, line) for text, line in pairs if english().normalize_and_split(text) != line.split()] == []


def test_it_needs_no_java_and_is_a_reward_that_pays_for_ending(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    captions, references = (
        ["Two kids sit on a sofa.", "a dog runs\n", ""],
        [["two children sitting on a couch"]] * 3,
    )
    scorer, measured = capcritic.Scorer(None, "meteor"), capcritic.evaluate(captions, references, metrics="meteor")
    rewards = scorer.score(captions, references=references)
    assert rewards == [each["METEOR"] for each in measured.per_image.values()] and rewards[0] > 0.7 > rewards[1] > 0
    ended, cut = scorer.score([captions[0]] * 2, references=references[:2], ended=[True, False])
    assert ended > cut and scorer.score([""], references=references[:1], ended=[True]) == [0]


def test_a_damaged_index_is_built_again():
    expected = load_paraphrases()
    (kept,) = (default_cache() / "meteor").iterdir()
    content = bytearray(kept.read_bytes())
    content[len(content) // 2] ^= 1
    kept.write_bytes(content)
    load_paraphrases.cache_clear()
    assert all((ours == theirs).all() for ours, theirs in zip(load_paraphrases(), expected, strict=True))
    assert kept.read_bytes() != content


def test_endless_repetition_is_scored_up_to_a_limit(monkeypatch):
    assert (
        capcritic.evaluate(["the dog " * 100 + "x"], [["the dog " * 100]], metrics="meteor").scores["METEOR"] * 2 > 0.9
    )
    monkeypatch.setattr(alignment, "_MAX_MATCHES", 10_000)
    with pytest.raises(DataError, match="too many for METEOR"):
        capcritic.evaluate(["the dog " * 100 + "x"], [["the dog " * 100]], metrics="meteor")


@pytest.mark.parametrize("text", ["Ein Hund läuft über die Wiese", "Un chien court dans le parc", "一只狗在草地上"])
def test_other_languages_are_refused(text):
    for side, pair in (("references", (["a dog"], [[text]])), ("predictions", ([text], [["a dog"]]))):
        with pytest.raises(DataError, match=f"METEOR is for English only, and the {side}"):
            capcritic.evaluate(*pair, metrics="meteor")


def test_english_is_not_refused_however_short(flickr8k):
    lines = (flickr8k / "Flickr8k.token.txt").read_text().splitlines()
    texts = [line.split("\t")[1] for line in lines[::40]]
    for captions in (texts, ["a a a a"] * 50, ["pizza"], [""], *([text] for text in texts)):
        assert require_english(captions, "references", "METEOR") is None
