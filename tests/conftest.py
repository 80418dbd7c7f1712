import shutil

import pytest
from captions import write_references
from hypothesis import settings
from runs import ROOT, train
from servers import Redis, Service
from tiny_judges import save_classifier, save_two_towers
from tiny_text import save_text_encoder

from capcritic.client import RewardClient
from capcritic.services.train.sample import write_sample

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPCRITIC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def flickr8k():
    folder = ROOT.parent / "shared" / "data" / "flickr8k"
    if not folder.is_dir():
        pytest.skip("Flickr8k is not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def coco():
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
    """An unbroken run of the quick recipe. Tests must not change it."""
    run = tmp_path_factory.mktemp("finished") / "run"
    train(scenes, run)
    return run


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    """The folder of a tiny BERT with three layers."""
    return str(save_text_encoder(tmp_path_factory.mktemp("bert")))


@pytest.fixture(scope="session")
def references_file(tmp_path_factory):
    return write_references(tmp_path_factory.mktemp("references"))


@pytest.fixture(scope="session")
def hinge_flags(text_encoder):
    return ("--rewards", "cider,hinge", "--set", f"hinge.encoder={text_encoder}", "--set", "hinge.layers=2")


@pytest.fixture(scope="session")
def service(references_file, hinge_flags, tmp_path_factory):
    """A server with a default set and the tiny encoder. Tests must not stop it."""
    with Service(tmp_path_factory.mktemp("service"), "--references", references_file, *hinge_flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(service):
    with RewardClient(service.url, retries=0) as connected:
        yield connected


@pytest.fixture
def start_redis(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server, which `make test` sets up")
    return lambda *arguments: Redis(tmp_path / "redis", *arguments)


@pytest.fixture(scope="session")
def judges(text_encoder, tmp_path_factory):
    """By reward, the settings that give it tiny models."""
    both = {"encoder": text_encoder, "classifier": save_classifier(tmp_path_factory.mktemp("nli"))}
    photo = {"model": save_two_towers(tmp_path_factory.mktemp("siglip"))}
    return {"soft_match": {"encoder": text_encoder}, "entailment": both, "critic": both, "image_match": photo}
