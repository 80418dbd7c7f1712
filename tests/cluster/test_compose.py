"""The compose files and the Dockerfile, checked by their own tools and run as processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import local_stack
import pytest
import redis
from captions import REFERENCES, items, rewards_of
from compose_file import read_services
from runs import ROOT, outcome
from stack import list_live_actors, read_secret, running_stack

from capcritic.client import RewardClient

COMPOSE, WITH_GPU = ROOT / "docker-compose.yml", ROOT / "docker-compose.gpu.yml"
VARIABLES = [
    {},
    {"DATA": "/my photos", "SCORERS": "5", "SERVE_ARGS": "", "TRAIN_ARGS": "--set 'rl.rewards={cider=1}'"},
    {"DATA": "", "RUN": "second", "ENDPOINT_PORT": "1234"},
]

WHOLE_STACK = """
import sys, pathlib
sys.path[:0] = sys.argv[3:]
from stack import running_stack

with running_stack(*map(pathlib.Path, sys.argv[1:3]), SCORERS="1", SERVE_ARGS="") as stack:
    assert stack.processes["learner-1"].wait() == 0
"""


def compose_config(*files, **variables):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose, which `make test` gets from conda-forge")
    command = ["docker-compose", *(f"--file={file}" for file in files), "config", "--format=json"]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]} | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("variables", VARIABLES)
def test_our_reading_of_the_compose_file_is_composes(variables):
    theirs, ours = compose_config(COMPOSE, **variables), read_services(COMPOSE, variables)
    assert ours.keys() == theirs.keys()
    for name, service in theirs.items():
        assert ours[name].command == (service["entrypoint"] or []) + (service["command"] or [])
        assert ours[name].environment == service.get("environment", {})
        assert ours[name].replicas == service.get("deploy", {}).get("replicas", 1)
        assert ours[name].mounts.keys() == {volume["target"] for volume in service["volumes"]}
        published = {port["target"]: int(port["published"]) for port in service.get("ports", [])}
        assert {port: to for port, to in ours[name].ports.items() if to} == published


def test_services_are_checked_confined_and_published_on_loopback_only():
    services = compose_config(COMPOSE, WITH_GPU)
    for name, service in services.items():
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert name == "secrets" or service["healthcheck"]["test"]
        ours = service["image"].startswith("capcritic:")
        assert service["command"][0] == "capcritic" if ours else service["user"] not in ("root", "0")
    with_gpu = {name for name, service in services.items() if "gpu" in json.dumps(service.get("deploy"))}
    assert with_gpu == {"learner", "embedder"}


def test_each_image_is_built_once_with_its_own_torch():
    assert {service.get("pull_policy") for service in compose_config(COMPOSE, WITH_GPU).values()} == {"never", None}
    for variables, build in (({}, "cu130"), ({"TORCH_BUILD": "cu126"}, "cu126")):
        services = compose_config(COMPOSE, WITH_GPU, **variables)
        built = [(each["image"], each["build"].get("args")) for each in services.values() if "build" in each]
        assert built == [(f"capcritic:{build}", {"TORCH_BUILD": build}), ("capcritic:cpu", None)]
        assert (services["learner"]["image"], services["scorer"]["image"]) == (f"capcritic:{build}", "capcritic:cpu")
    dockerfile = (ROOT / "services" / "Dockerfile").read_text()
    assert "\nARG TORCH_BUILD=cpu\n" in dockerfile and "\nENV TORCH_DISABLE_NATIVE_JIT=1\n" in dockerfile


def test_the_documented_way_to_scale_leaves_the_learner_alone():
    """Compose creates anew each service that a command reaches, if its settings differ from the running ones."""
    texts = [path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md"))]
    commands = {command for text in texts for command in re.findall(r"docker compose [^`\n]*scorer=\w+", text)}
    assert commands == {"docker compose scale --no-deps scorer=8"}
    running, forgotten = compose_config(COMPOSE, WITH_GPU, **VARIABLES[2] | VARIABLES[1]), compose_config(COMPOSE)
    assert running["learner"] != forgotten["learner"]
    assert running["scorer"] | {"deploy": None} == forgotten["scorer"] | {"deploy": None}


def test_hadolint_accepts_the_dockerfile():
    done = subprocess.run(
        [Path(sys.executable).with_name("hadolint"), ROOT / "services/Dockerfile"], capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"")


def test_the_local_stack_takes_no_ephemeral_port(tmp_path):
    """Any outgoing connection could take such a port before the service binds it."""
    first_ephemeral_port = 32_768
    stack = local_stack.LocalStack(COMPOSE, tmp_path, {})
    assert max(stack.ports.values()) < first_ephemeral_port


def test_the_local_stack_assigns_no_port_twice(tmp_path, monkeypatch):
    each_port_twice = (20_000 + draw // 2 for draw in range(100))
    monkeypatch.setattr(local_stack, "free_port", lambda: next(each_port_twice))
    stack = local_stack.LocalStack(COMPOSE, tmp_path, {"ENDPOINT_PORT": "20000"})
    assert len(set(stack.ports.values())) == len(stack.ports)


def test_the_local_stack_imports_without_pytests_search_path():
    subprocess.run([sys.executable, "-c", "import local_stack"], cwd=ROOT / "tests" / "support", check=True)


@pytest.mark.system
def test_the_services_train_and_serve(scenes, finished_run, client, start_redis, tmp_path):
    with running_stack(tmp_path, scenes, SCORERS="1", SERVE_ARGS="") as stack:
        assert stack.processes["learner-1"].wait(600) == 0, stack.log("learner-1").read_text()
        assert outcome(tmp_path / "runs" / "run-data") == outcome(finished_run)

        with RewardClient(stack.url(8000), api_key=read_secret(stack, "api")) as theirs:
            assert theirs.score([{"image_id": "scene-0001.png", "captions": ["a big purple cross"]}]).reference_set
            answer = theirs.score(items(70), reference_set=theirs.create_set(REFERENCES).reference_set)
        assert rewards_of(answer) == rewards_of(client.score(items(70)))
        assert [actor["name"] for actor in list_live_actors(stack)] == ["reward-scorer-0"]

        for url in (f"{stack.url(8265)}/logical/actors", f"{stack.url(8000)}/v1/info"):
            assert httpx.get(url).status_code == 401
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(port=stack.ports[6379]).ping()
    assert {name: process.returncode for name, process in stack.processes.items() if process.returncode} == {}
    assert not stack.is_healthy("endpoint-1") and not stack.is_healthy("redis-1")


@pytest.mark.slow
def test_the_services_contact_nothing_but_each_other(traced, scenes, start_redis, tmp_path):
    folders = (tmp_path / "stack", scenes, ROOT / "tests" / "support", ROOT / "benchmarks")
    assert traced([sys.executable, "-c", WHOLE_STACK, *folders]) == set()
