"""One Compose project, which the tests of this folder bring up and down with different variables."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from docker_stack import DockerStack
from huggingface_hub.constants import HF_HUB_CACHE
from judge_server import JudgeServer
from runs import QUICK, ROOT
from tiny_chat import save_chat_model

import capcritic

SAMPLE_MODELS = ("models--sentence-transformers--all-MiniLM-L6-v2", "models--google--siglip-base-patch16-224")


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A project whose image is built, and whose cache has the sample's models. Nothing is running."""
    stack = DockerStack(tmp_path_factory.mktemp("compose"))
    if stack.shell("docker info && docker compose version", check=False) is None:
        pytest.skip("needs a Docker engine, and its Compose plugin")

    grafana = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["grafana"]["image"]
    if stack.shell(f"docker image inspect {grafana} || docker pull {grafana}", check=False) is None:
        # An engine that can pull nothing may have been given the other images. Nothing depends on Grafana.
        stack.leave_out("grafana")

    try:
        stack.shell("docker compose build")
        copy_sample_models(stack)
        yield stack
    finally:
        stack.shell("docker compose down --volumes --timeout 1")


def copy_sample_models(stack):
    """Copies the models from this machine's cache, so that the containers need no network."""
    capcritic.Scorer(rewards=["soft_match", "image_match"])  # This downloads any that are missing.
    unpack = "mkdir -p /cache/huggingface/hub && tar -x -C /cache/huggingface/hub"
    with subprocess.Popen(["tar", "-c", "-C", HF_HUB_CACHE, *SAMPLE_MODELS], stdout=subprocess.PIPE) as archive:
        stack.shell(f"docker compose run --rm -T --no-deps scorer sh -c '{unpack}'", stdin=archive.stdout)


@pytest.fixture(scope="module")
def stack(project, request):
    """The project, which is brought down after each file of tests. Its log is kept in its temporary folder."""
    yield project
    (project.folder / f"{request.path.stem}.log").write_text(project.log(""))
    project.shell("docker compose down --timeout 1")


@pytest.fixture(scope="session")
def judge(project):
    """A judge's server on this machine. It listens on the address at which containers reach their host."""
    look_up = "docker compose run --rm -T --no-deps embedder getent ahostsv4 host.docker.internal"
    gateway, *_ = project.shell(look_up).split()
    with JudgeServer(host=gateway) as server:
        server.url = server.url.replace(gateway, "host.docker.internal")
        yield server


@pytest.fixture(scope="session")
def models_folder(text_encoder, judges, tmp_path_factory):
    """A folder for MODELS, with the tiny models `text`, `nli`, `matcher` and `chat`, a recipe and synonyms."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(text_encoder, folder / "text")
    shutil.copytree(judges["critic"]["classifier"], folder / "nli")
    shutil.copytree(judges["image_match"]["model"], folder / "matcher")
    save_chat_model(folder / "chat", "smolvlm")
    shutil.copy(QUICK, folder)
    (folder / "synonyms.txt").write_text("dog, puppy\ncat, kitten\n")
    return readable_by_containers(folder)


@pytest.fixture(scope="session")
def data_folder(scenes, tmp_path_factory):
    """A folder for DATA, with a space in its name."""
    folder = tmp_path_factory.mktemp("data") / "my photos"
    return readable_by_containers(shutil.copytree(scenes.parent, folder))


def readable_by_containers(folder: Path):
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder
