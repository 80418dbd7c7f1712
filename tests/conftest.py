"""Fixtures that tests in several folders share. The modules that they import are in `tests/support`."""

import shutil

import pytest
from captions import write_references
from hypothesis import settings
from runs import ROOT, train
from servers import Redis, Service
from tiny_chat import save_chat_model
from tiny_judges import save_classifier, save_two_towers
from tiny_text import save_text_encoder

from capcritic.client import RewardClient
from capcritic.services.train.sample import write_sample

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Points capcritic's cache at a temporary folder, so that tests never touch the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPCRITIC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def flickr8k():
    """The folder of Flickr8k. The test is skipped if it is missing."""
    folder = ROOT.parent / "shared" / "data" / "flickr8k"
    if not folder.is_dir():
        pytest.skip("Flickr8k is not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def coco():
    """The file of COCO's validation captions. The test is skipped if it is missing."""
    path = ROOT.parent / "shared" / "data" / "coco" / "captions_val2017.json"
    if not path.is_file():
        pytest.skip("COCO's captions are not in ../shared/data")
    return path


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The JSONL file of 60 drawn scenes. Tests must not change it."""
    return write_sample(tmp_path_factory.mktemp("data") / "scenes", count=60)


@pytest.fixture(scope="session")
def finished_run(scenes, tmp_path_factory):
    """The folder of an uninterrupted run of the quick recipe. Tests must not change it."""
    run = tmp_path_factory.mktemp("finished") / "run"
    train(scenes, run)
    return run


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    """The folder of a tiny BERT with three layers."""
    return str(save_text_encoder(tmp_path_factory.mktemp("bert")))


@pytest.fixture(scope="session")
def references_file(tmp_path_factory):
    """The JSON file of `captions.REFERENCES`."""
    return write_references(tmp_path_factory.mktemp("references"))


@pytest.fixture(scope="session")
def hinge_flags(text_encoder):
    """The server flags that turn on CIDEr-D and the hinge reward, with the tiny encoder."""
    return ("--rewards", "cider,hinge", "--set", f"hinge.encoder={text_encoder}", "--set", "hinge.layers=2")


@pytest.fixture(scope="session")
def service(references_file, hinge_flags, tmp_path_factory):
    """A running reward server with a default reference set and the tiny encoder. Tests must not stop it."""
    with Service(tmp_path_factory.mktemp("service"), "--references", references_file, *hinge_flags) as server:
        yield server


@pytest.fixture(scope="session")
def client(service):
    """A client of the `service` fixture that never retries."""
    with RewardClient(service.url, retries=0) as reward_client:
        yield reward_client


@pytest.fixture
def start_redis(tmp_path):
    """A function that returns a private `Redis` server. The test is skipped if Redis is not installed."""
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server, which `make test` sets up")
    return lambda *arguments: Redis(tmp_path / "redis", *arguments)


@pytest.fixture(scope="session")
def judges(text_encoder, tmp_path_factory):
    """The settings that give each model-based reward tiny models, by the reward's name."""
    classifier = save_classifier(tmp_path_factory.mktemp("nli"))
    two_towers = save_two_towers(tmp_path_factory.mktemp("siglip"))
    return {
        "soft_match": {"encoder": text_encoder},
        "entailment": {"encoder": text_encoder, "classifier": classifier},
        "critic": {"encoder": text_encoder, "classifier": classifier},
        "image_match": {"model": two_towers},
    }


@pytest.fixture(scope="session")
def tiny_fact_check(judges, tmp_path_factory):
    """The settings that give `fact_check` tiny local models, under that reward's name."""
    chat_model = save_chat_model(tmp_path_factory.mktemp("judge"), "smolvlm")
    return {"fact_check": {"model": str(chat_model), "matcher": judges["image_match"]["model"]}}
