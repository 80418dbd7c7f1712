"""A chat model trains on photos alone against a judge's server, and the endpoint offers every kind of reward."""

import base64
import shutil

import httpx
import pytest
from captions import REFERENCES, items
from runs import metrics

import capcritic

pytestmark = pytest.mark.docker
SERVED = "meteor,critic,image_match,fact_check,chair"
TINY_MODELS = (
    "critic.encoder=/models/text critic.classifier=/models/nli image_match.model=/models/matcher "
    "fact_check.matcher=/models/matcher"
)
SHORT_RUN = "decoding.max_length=12 rl.steps=2 rl.batch_size=2 rl.log_every=1"


def as_flags(settings):
    return " ".join(f"--set {setting}" for setting in settings.split())


@pytest.fixture(scope="module")
def photos(data_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for photo in sorted(data_folder.glob("*.png"))[:30]:
        shutil.copy(photo, folder)
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def running(stack, photos, models_folder, judge):
    judge.headers_seen.clear()
    models = f"{TINY_MODELS} fact_check.url={judge.url}"
    stack.configure(
        DATA=photos,
        RUN="chat",
        MODELS=models_folder,
        MODEL="/models/chat",
        CAPCRITIC_JUDGE_KEY="another key",
        SCORERS=1,
        TRAIN_ARGS=as_flags(f"{models} {SHORT_RUN}"),
        SERVE_ARGS=f"--rewards {SERVED} {as_flags(models)} --set chair.synonyms=/models/synonyms.txt",
    )
    stack.documented("docker compose up")
    stack.wait_until_healthy("endpoint")


@pytest.fixture(scope="module")
def score(running, stack):
    """A function that posts one item to the endpoint, and returns its captions' rewards."""
    headers = {"Authorization": f"Bearer {stack.secret('api')}"}

    def post(reward, **item):
        body = {"items": [item], "rewards": {reward: 1}, "filler_penalty": False}
        response = httpx.post(f"{stack.url(8000)}/v1/score", json=body, headers=headers, timeout=300)
        assert response.status_code == 200, response.text
        return response.json()["items"][0]["rewards"]

    return post


def test_a_chat_model_trains_on_photos_alone(running, stack, judge):
    stack.wait_for_learner()
    stack.documented("docker compose cp learner:/runs .")
    run = stack.folder / "runs" / "chat"
    assert [row["step"] for row in metrics(run) if "reward_fact_check" in row] == [1, 2]
    assert (run / "report.html").exists()
    assert {headers["Authorization"] for headers in judge.headers_seen} == {"Bearer another key"}


@pytest.mark.parametrize("reward", ["meteor", "critic"])
def test_the_image_scores_references_as_this_install_does(score, judges, reward):
    (item,) = items(1)
    references = REFERENCES[item["image_id"]]
    settings = {reward: judges[reward]} if reward in judges else {}
    scorer = capcritic.Scorer(rewards=reward, filler_penalty=False, **settings)
    expected = scorer.score(item["captions"], references=[references] * len(item["captions"]))
    assert score(reward, captions=item["captions"], references=references) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("reward", ["image_match", "fact_check"])
def test_the_image_scores_photos(score, photos, reward):
    photo = base64.b64encode(next(photos.iterdir()).read_bytes()).decode()
    first, second = score(reward, captions=["A red circle is on the left.", "A dog runs on a beach."], image=photo)
    assert first != second


def test_the_image_counts_invented_objects(score):
    true, invented = score("chair", captions=["A dog.", "A dog and a cat."], columns={"objects": [["dog"], ["dog"]]})
    assert true > invented
