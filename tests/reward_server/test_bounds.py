"""What a policy or a client can send costs bounded work, and a photo is scored as it was given."""

import base64
import io
import threading

import httpx
import pytest
from captions import REFERENCES
from PIL import Image

import capcritic
from capcritic.adapters import compute_score
from capcritic.client import RequestError
from capcritic.common.sentences import MAX_SENTENCES

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
AT_THE_LIMIT, PAST_IT = ("a dog. " * count for count in (MAX_SENTENCES, MAX_SENTENCES + 1))


def test_a_caption_of_too_many_sentences_is_empty_and_counted(references_file, judges):
    options = {"source": references_file, "rewards": {"critic": 1, "chrf": 1}, "critic": judges["critic"]}
    within, past = (compute_score("", text, "3", **options) for text in (AT_THE_LIMIT, PAST_IT))
    assert (within["too_long"], past["too_long"]) == (0, 1)
    assert past["critic"] == past["chrf"] == 0 < within["critic"]
    assert compute_score("", PAST_IT, "3", source=references_file, rewards="chrf")["score"] > 0


def test_evaluate_names_such_a_caption(judges):
    result = capcritic.evaluate({"3": PAST_IT}, REFERENCES, metrics="critic", critic=judges["critic"])
    assert result.scores["critic"] == 0 and any("over 100 sentences" in warning for warning in result.warnings)


def test_a_small_file_with_a_vast_picture_is_refused(service):
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    item = {"image_id": "3", "captions": ["a dog"], "image": base64.b64encode(file.getvalue()).decode()}
    answer = httpx.post(f"{service.url}/v1/score", json={"items": [item], "rewards": {"hinge": 1}}, timeout=60)
    assert answer.status_code == 413 and "over 64,000,000 pixels" in answer.text


def test_submit_scores_the_photo_that_the_file_held_at_the_call(scenes, judges, tmp_path):
    first, second = sorted(scenes.parent.glob("*.png"))[:2]
    table = {"image_match": judges["image_match"]}
    expected = capcritic.Scorer(rewards="image_match", **table).score(["a dog"] * 2, images=[first, second])
    is_overwritten = threading.Event()
    given = []

    def wait_for_the_loop(captions, images):
        is_overwritten.wait(60)
        return [0] * len(captions)

    def look(captions, images):
        given.extend(images)
        return [0] * len(captions)

    scorer = capcritic.Scorer(rewards=[wait_for_the_loop, "image_match", look], **table)
    reused = tmp_path / "photo.png"
    reused.write_bytes(first.read_bytes())
    pending = scorer.submit(["a dog"], images=[reused])
    reused.write_bytes(second.read_bytes())
    is_overwritten.set()
    assert pending.result().rewards == pytest.approx(expected[:1], abs=1e-6) != pytest.approx(expected[1:], abs=1e-6)
    assert given[0].tobytes() == Image.open(first).convert("RGB").tobytes()
    assert scorer.score(["a dog"], images=[first]) == pytest.approx(expected[:1], abs=1e-6)


def test_a_sets_photo_that_has_changed_is_an_error(scenes, judges, tmp_path):
    first, second = sorted(scenes.parent.glob("*.png"))[:2]
    (tmp_path / "photo.png").write_bytes(first.read_bytes())
    scorer = capcritic.Scorer(
        rewards="image_match", images={"1": tmp_path / "photo.png"}, image_match=judges["image_match"]
    )
    (tmp_path / "photo.png").write_bytes(second.read_bytes())
    with pytest.raises(RequestError, match="has changed since it was first read"):
        scorer.score(["a dog"], image_ids=["1"])
