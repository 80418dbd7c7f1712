import json
import os
import signal
import sys

import pytest
from oracle import java_tokens, needs_java
from pycocoevalcap.meteor.meteor import Meteor
from vlm_text import vlm_captions

import capcritic
from capcritic import compat
from capcritic.common.errors import DataError, RewardError
from capcritic.reward_server.rewards import spice
from capcritic.reward_server.rewards.english import require_english
from capcritic.reward_server.rewards.meteor.reward import shared_meteor

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")


@pytest.fixture(scope="module")
def meteor():
    """Started where Java would write decimal commas."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE -Dfile.encoding=ISO-8859-1")
        shared_meteor().statistics(["a"], [["a"]])
    yield shared_meteor()
    shared_meteor().close()


@needs_java
def test_meteor_equals_pycocoevalcaps(meteor):
    texts = [text.replace("|", "") for text in vlm_captions(90)]
    captions, references = (
        [*texts[:30], texts[0], ""],
        [*zip(texts[30:60], texts[60:], strict=True), texts[:2], texts[:2]],
    )
    tokens = iter(java_tokens([*captions, *(text for pair in references for text in pair)]))
    res = {n: [next(tokens)] for n in range(32)}
    gts = {n: [next(tokens), next(tokens)] for n in range(32)}
    corpus, images = Meteor().compute_score(gts, res)

    ours = capcritic.evaluate(captions, references, metrics="meteor", extract=False)
    assert ours.scores == {"METEOR": pytest.approx(corpus, abs=1e-12)}
    assert [each["METEOR"] for each in ours.per_image.values()] == pytest.approx(images, abs=1e-12)
    assert compat.Meteor().compute_score(gts, res) == (pytest.approx(corpus), pytest.approx(images))
    assert images[-2:] == [1, 0]


@needs_java
def test_no_text_can_break_meteors_protocol(meteor):
    process = meteor._process
    clean = meteor.statistics(["a dog runs", "a cat"], [["a dog runs fast"], ["a cat sits"]])
    dirty = meteor.statistics(["a ||| dog\nruns", "a\rcat"], [["a dog |||||| runs\r\nfast"], ["a cat\u2028sits\ud800"]])
    assert dirty.tolist() == clean.tolist()
    assert meteor._process is process


@needs_java
def test_a_hung_meteor_is_an_error_and_is_ended(meteor, monkeypatch):
    process = meteor._process
    monkeypatch.setattr(meteor, "_deadline_seconds", 0.3)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(RewardError, match=r"no answer in 0\.3 seconds"):
        meteor.statistics(["a " * 100_000], [["a"]])
    assert process.returncode == -signal.SIGKILL


@needs_java
def test_a_java_that_cannot_start_is_quoted(monkeypatch):
    shared_meteor().close()
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:+NoSuchOption")
    with pytest.raises(RewardError, match="NoSuchOption"):
        capcritic.evaluate(["a dog"], [["a dog"]], metrics="meteor")


@pytest.mark.parametrize("metric", ["meteor", "spice"])
def test_without_java_the_message_says_what_to_install(monkeypatch, tmp_path, metric):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RewardError, match=r"needs Java.*openjdk"):
        capcritic.evaluate(["a dog"], [["a dog"]], metrics=metric)


@pytest.mark.parametrize("text", ["Ein Hund läuft über die Wiese", "Un chien court dans le parc", "一只狗在草地上"])
def test_other_languages_are_refused(text):
    with pytest.raises(DataError, match="METEOR is for English only, and the references"):
        require_english([text], "references", "METEOR")


def test_english_is_not_refused_however_short(flickr8k):
    lines = (flickr8k / "Flickr8k.token.txt").read_text().splitlines()
    texts = [line.split("\t")[1] for line in lines[::40]]
    for captions in (texts, ["a a a a"] * 50, ["pizza"], [""], *([text] for text in texts)):
        assert require_english(captions, "references", "METEOR") is None


@pytest.fixture
def spice_folder(tmp_path, monkeypatch):
    """CoreNLP is a large download, so a script stands in for Java and speaks the jar's file protocol."""
    (tmp_path / "lib").mkdir()
    (tmp_path / "java").write_text(
        f"#!{sys.executable}\n"
        "import json, os, sys\n"
        "if '-version' in sys.argv: sys.exit(print('openjdk version', json.dumps(os.environ['VERSION'])))\n"
        "given, scored = sys.argv[sys.argv.index('-out') - 1], sys.argv[sys.argv.index('-out') + 1]\n"
        "scores = lambda item: {'All': {'f': 1 / len(item['test'].split())}, 'Color': {'f': None}}\n"
        "items = [{'image_id': item['image_id'], 'scores': scores(item)} for item in json.load(open(given))]\n"
        "json.dump(items[::-1], open(scored, 'w'))\n"
    )
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(spice, "coco_folder", lambda name: tmp_path)
    return tmp_path


def test_spice_names_all_that_it_lacks_and_downloads_nothing(spice_folder, monkeypatch):
    monkeypatch.setenv("VERSION", "17.0.1")
    with pytest.raises(RewardError, match=r"(?s)corenlp-3\.6\.0\.jar.*get_stanford_models.*Java 8 to 14"):
        compat.Spice()
    assert not list((spice_folder / "lib").iterdir())


def test_spice_scores_go_to_their_own_images(spice_folder, monkeypatch):
    monkeypatch.setenv("VERSION", "1.8.0")
    for name in spice._CORENLP_JARS:
        (spice_folder / "lib" / name).touch()
    result = capcritic.evaluate({"b": "The dog.", "a": "A cat on grass"}, {"b": "a dog", "a": "a cat"}, metrics="spice")
    assert (result.scores, result.per_image) == ({"SPICE": 0.375}, {"b": {"SPICE": 0.5}, "a": {"SPICE": 0.25}})
    _, images = compat.Spice().compute_score({2: ["a dog"], 1: ["a cat"]}, {2: ["the dog"], 1: ["cat"]})
    assert json.dumps(images) == json.dumps([{"All": {"f": f}, "Color": {"f": float("nan")}} for f in (1.0, 0.5)])
    with pytest.raises(RewardError, match=r"(?s)SPICE's Java process failed.*ZeroDivisionError"):
        capcritic.evaluate([""], [["a dog"]], metrics="spice")
