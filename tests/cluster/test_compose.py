"""The compose files and the Dockerfile, checked by their own tools. tests/docker runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runs import ROOT

from capcritic.services.emulator.compose_file import read_services

COMPOSE, WITH_GPU = ROOT / "docker-compose.yml", ROOT / "docker-compose.gpu.yml"
VARIABLES = [
    {},
    {"DATA": "/my photos", "SCORERS": "5", "SERVE_ARGS": "", "TRAIN_ARGS": "--set 'rl.rewards={cider=1}'"},
    {"DATA": "", "RUN": "second", "ENDPOINT_PORT": "1234"},
    {"MODELS": "/my models", "MODEL": "/models/a chat model"},
]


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
        environment = service.get("environment", {})
        assert ours[name].environment == {name: value for name, value in environment.items() if value is not None}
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


def test_keys_reach_only_the_services_that_use_them():
    services = compose_config(COMPOSE, CAPCRITIC_JUDGE_KEY="secret-one", HF_TOKEN="secret-two")
    for secret in ("secret-one", "secret-two"):
        holders = {name for name, service in services.items() if secret in json.dumps(service)}
        assert holders == {"learner", "embedder", "endpoint"}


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
