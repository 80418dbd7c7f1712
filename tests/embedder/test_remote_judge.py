"""A judge on a server: what is sent, what is cached, and that no failure of the server ever yields a number."""

import base64
import io
import itertools
import math
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from judge_server import JudgeServer, completion, question_text
from PIL import Image

import capcritic
from capcritic.common.deadline import Deadline
from capcritic.common.errors import DeadlineError, RewardError, SettingError, StorageError
from capcritic.embedder.questions import endpoint
from capcritic.embedder.questions.replies import Reply, UnusableReplyError, read_answer_text

QUESTION = "Is {caption} well written?"
KEY = "sk-0123456789secret"


@pytest.fixture(autouse=True)
def _empty_cache_and_short_pauses(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPCRITIC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture
def server():
    with JudgeServer(opinion=lambda text: {"5": 0.3, " 5": 0.1, "2": 0.1, "The": 0.5}) as running:
        yield running


def rubric_scorer(url, question=QUESTION, **settings):
    return capcritic.Scorer(rewards="rubric", rubric={"question": question, "url": url, **settings})


def numbered_captions(count):
    return [f"a dog with {number} spots" for number in range(count)]


def test_the_score_is_the_expected_rating_among_the_allowed_answers(server):
    assert rubric_scorer(server.url).score(["a dog"]) == pytest.approx([(0.4 * 5 + 0.1 * 2) / 0.5])

    (request,) = server.requests
    assert question_text(request) == 'Is "a dog" well written?\nAnswer with only one of these: 1, 2, 3, 4, 5.'
    assert (request["model"], request["temperature"], request["top_logprobs"]) == ("judge", 1, 20)
    assert (request["reasoning_effort"], request["chat_template_kwargs"]) == ("none", {"enable_thinking": False})


def test_the_photo_comes_first_as_a_small_jpeg_without_metadata(server, tmp_path):
    metadata = Image.Exif()
    metadata[0x010E] = "taken at home"
    Image.new("RGB", (3000, 1500), "blue").save(tmp_path / "large.jpg", exif=metadata, comment="taken at home")
    rubric_scorer(server.url, "Does {caption} fit? {photo}").score(["a sky"], images=[tmp_path / "large.jpg"])

    photo_part, text_part = server.requests[0]["messages"][0]["content"]
    jpeg = base64.b64decode(photo_part["image_url"]["url"].removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(jpeg)).size == (1024, 512)
    assert b"taken at home" not in jpeg
    assert text_part["text"].startswith('Does "a sky" fit?\n')


@pytest.mark.parametrize("refused", [["reasoning_effort"], ["chat_template_kwargs", "max_tokens"], ["logprobs"]])
def test_the_probe_leaves_out_the_fields_that_a_server_refuses(refused):
    with JudgeServer(opinion=lambda text: {"4": 0.75, "2": 0.25}, refuses=refused) as server:
        (score,) = rubric_scorer(server.url).score(["a dog"])
    assert score == pytest.approx(4 if refused == ["logprobs"] else 3.5)
    assert len(server.requests) == 1


def test_a_model_must_be_named_if_the_server_has_several():
    with JudgeServer(models=["small", "large"]) as server:
        with pytest.raises(SettingError, match=r"several models: 'small', 'large'\. Name one as rubric\.model"):
            rubric_scorer(server.url)
        rubric_scorer(server.url, model="large").score(["a dog"])
    assert server.requests[0]["model"] == "large"


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/chat/completions"])
def test_a_url_may_be_typed_in_any_usual_way(server, ending):
    assert rubric_scorer(server.url.removesuffix("/v1") + ending).score(["a dog"]) == pytest.approx([4.4])


def test_a_server_that_is_down_fails_at_the_start(server):
    server.die()
    with pytest.raises(RewardError, match=r"The judge of rubric at http://127\.0\.0\.1.*the connection failed"):
        rubric_scorer(server.url)


FAULTS = {
    "stalls": (lambda handler: time.sleep(1), "no answer in 0.3 seconds"),
    "trickles": (lambda handler: handler.trickle(), "no answer in 0.3 seconds"),
    "sheds load": (lambda handler: handler.reply(503, {"error": "busy"}), "status 503"),
    "limits the rate": (lambda handler: handler.reply(429, {"error": "slow down"}), "status 429"),
    "hangs up": (lambda handler: handler.hang_up(), "the connection failed"),
    "sends a page": (lambda handler: handler.reply(200, b"<html>5</html>"), "not a chat completion"),
    "sends no choices": (lambda handler: handler.reply(200, {"choices": []}), "not a chat completion"),
    "drops the log-probabilities": (lambda handler: handler.reply(200, completion("5")), "no log-probabilities"),
    "starts to reason": (
        lambda handler: handler.reply(200, completion("<think>", {"<think>": 1, "5": 1e-9})),
        "must answer one of 1, 2, 3, 4, 5",
    ),
    "sends NaN": (lambda handler: handler.reply(200, completion("5", {"5": math.nan})), "log-probability nan"),
    "sends logits": (lambda handler: handler.reply(200, completion("5", {"5": 20.0})), "log-probability 2.99"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_lasting_fault_is_an_error_and_a_passing_one_is_retried(server, name):
    fault, message = FAULTS[name]
    scorer = rubric_scorer(server.url, retries=1, timeout=0.3)
    server.fault = fault
    with pytest.raises(RewardError, match=f"failed 2 time.*{message}"):
        scorer.score(["a dog"])
    assert len(server.requests) == 2

    def fail_once(handler):
        server.fault = None
        fault(handler)

    server.fault = fail_once
    assert scorer.score(["a dog"]) == pytest.approx([4.4])


def test_a_refusal_is_not_retried_and_a_redirect_is_not_followed(server):
    scorer = rubric_scorer(server.url)
    with JudgeServer() as elsewhere:
        server.fault = lambda handler: handler.reply(307, b"", Location=f"{elsewhere.url}/chat/completions")
        with pytest.raises(RewardError, match="refused a call: it answered with status 307"):
            scorer.score(["a dog"])
    assert (len(server.requests), elsewhere.headers_seen) == (1, [])


def test_after_a_server_dies_only_the_unanswered_questions_are_asked_again(server):
    captions = numbered_captions(20)
    calls = itertools.count(1)

    def die_after_ten_answers(text):
        server.is_dead = next(calls) >= 10
        return {"3": 1}

    server.opinion = die_after_ten_answers
    with pytest.raises(RewardError):
        rubric_scorer(server.url, retries=1, concurrency=1).score(captions)
    server.die()

    with JudgeServer(opinion=lambda text: {"5": 1}, port=server.server_port) as restarted:
        assert rubric_scorer(restarted.url).score(captions) == [3] * 10 + [5] * 10
    assert len(restarted.requests) == 10


def test_other_weights_under_the_same_name_share_no_answers(server):
    rubric_scorer(server.url).score(["a dog"])
    server.models = [{"id": "judge", "root": "/models/retrained"}]
    server.opinion = lambda text: {"1": 1}
    assert rubric_scorer(server.url).score(["a dog"]) == [1]


def test_calls_fill_the_limit_and_concurrent_requests_share_them(server):
    scorer = rubric_scorer(server.url, concurrency=8)
    captions = numbered_captions(32)
    # No call is answered until eight are waiting, so a client that keeps fewer in flight fails.
    eight_in_flight = threading.Barrier(8, timeout=20)
    server.latency = 0.05
    server.opinion = lambda text: {"3": 1} if eight_in_flight.wait() >= 0 else {}

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(scorer.score, [captions, captions[::-1], captions * 2]))
    assert results == [[3] * 32, [3] * 32, [3] * 64]
    assert len(server.requests) == 32
    assert server.most_in_flight <= 8


def test_a_call_in_flight_at_a_deadline_is_kept_for_the_retry(server):
    scorer = rubric_scorer(server.url, concurrency=2)
    server.latency = 0.5
    with pytest.raises(DeadlineError), Deadline(0.2).applied():
        scorer.score(numbered_captions(4))
    server.latency = 0
    assert scorer.score(numbered_captions(4)) == pytest.approx([4.4] * 4)
    assert len(server.requests) == 4


def test_the_key_is_sent_and_is_never_shown_or_stored(server, monkeypatch, tmp_path):
    monkeypatch.setenv("CAPCRITIC_JUDGE_KEY", f"{KEY}\n")
    scorer = rubric_scorer(server.url)
    scorer.score(["a dog"])
    assert {headers["Authorization"] for headers in server.headers_seen} == {f"Bearer {KEY}"}

    server.fault = lambda handler: handler.reply(401, {"error": f"Wrong key {KEY}"})
    with pytest.raises(RewardError, match=r"(?s)Wrong key \[the key\].*CAPCRITIC_JUDGE_KEY") as raised:
        scorer.score(["a cat"])
    assert KEY not in str(raised.getrepr(style="short", chain=True))
    stored = [pickle.dumps(scorer), *(path.read_bytes() for path in (tmp_path / "cache").iterdir())]
    assert not any(KEY.encode() in content for content in stored)


def test_openais_own_credentials_go_only_where_the_user_sends_them(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway-Key: {KEY}\nAuthorization: Bearer {KEY}")
    rubric_scorer(server.url).score(["a dog"])
    assert KEY not in "".join(map(str, server.headers_seen))

    rubric_scorer(server.url, key_variable="OPENAI_API_KEY")
    assert server.headers_seen[-1]["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    "settings",
    [{"url": f"http://me:{KEY}@localhost/v1"}, {"url": f"http://localhost/v1?key={KEY}"}, {"key_variable": KEY}],
)
def test_a_key_in_a_setting_is_refused_without_being_repeated(settings):
    with pytest.raises(SettingError) as raised:
        capcritic.Scorer(rewards="rubric", rubric={"question": QUESTION, **settings})
    assert KEY not in str(raised.getrepr(style="short", chain=True)).replace("{KEY}", "")


def test_a_damaged_cache_is_an_error_that_names_the_file(server, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "judge-answers-v1.sqlite").write_text("not a database" * 100)
    with pytest.raises(StorageError, match=r"judge-answers-v1\.sqlite.*delete it"):
        rubric_scorer(server.url)


@pytest.mark.parametrize(
    ("text", "answer"),
    [("Yes", "Yes"), (" no.", "No"), ("**Yes**, it does", "Yes"), ("(B)", "B"), ("Answer: A", "A"), ("4/5", "4")],
)
def test_an_answer_is_read_from_text(text, answer):
    answers = ["Yes", "No", "A", "B", "4"]
    probabilities = read_answer_text(Reply(**completion(text)), answers)
    assert probabilities.tolist() == [candidate == answer for candidate in answers]


@pytest.mark.parametrize("text", ["", "A dog runs", "No idea", "4.5", "42", "Yesterday", "I think yes", "Yes/No"])
def test_text_that_only_resembles_an_answer_is_refused(text):
    with pytest.raises(UnusableReplyError):
        read_answer_text(Reply(**completion(text)), ["Yes", "No", "A", "B", "4"])
