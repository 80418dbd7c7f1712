import json
import os
import sys

import pytest

import capcritic
from capcritic import compat
from capcritic.common.errors import RewardError
from capcritic.reward_server.rewards import spice

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")


def test_without_java_the_message_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RewardError, match=r"needs Java.*openjdk"):
        capcritic.evaluate(["a dog"], [["a dog"]], metrics="spice")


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
    monkeypatch.setattr(spice, "pycocoevalcap_folder", lambda name: tmp_path)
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
