"""The last release's own code stores one of everything and lists its interface, and this one must take it all."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from captions import REFERENCES
from runs import CAPCRITIC, QUICK, ROOT, invoke, record, released, start, train, train_arguments, wait_for_step
from servers import Service, wait_until
from tiny_chat import save_chat_model
from tiny_judges import flags_of

import capcritic
from capcritic.client import RewardClient
from capcritic.embedder.images.feature_cache import FeatureCache

pytestmark = pytest.mark.system
LAST_RELEASE = "4f47a85"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment in which `python -m capcritic` is the last release."""
    return released(LAST_RELEASE, tmp_path_factory.mktemp("release"))


def released_service(release, folder, *flags):
    return Service(folder, *flags, PYTHONPATH=release["PYTHONPATH"])


def test_its_interface_is_all_still_there(release, service, tmp_path):
    def surface(url, environment=None):
        command = [sys.executable, ROOT / "tests" / "support" / "public_surface.py", url]
        return set(subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).splitlines())

    with released_service(release, tmp_path) as old_service:
        old = surface(old_service.url, release)
    new = surface(service.url)
    assert {"flag capcritic train --from", "route post /v1/score", "setting rl.gamma", "member Batch ended"} <= old
    assert "flag capcritic train --dry-run" in new - old

    pages = Path(release["PYTHONPATH"]).glob("**/*.md")
    code = re.findall(r"(?s)```.*?```|`[^`]+`", "".join(page.read_text() for page in pages))
    documented_words = set(re.findall(r"\w+", " ".join(code)))
    gone = set()
    for line in old - new:
        kind, *words = re.findall(r"\w+", line)
        # A Python member or keyword is public only if the manual shows it.
        if kind not in ("member", "keyword") or documented_words.issuperset(words):
            gone.add(line)

    # A subclass still defines these, and test_reward_members.py sees them work. Only the base class lacks them.
    optional = {line for line in gone if re.match(r"\w+ Reward[ .](parts|recurring|explain|warnings|check)\b", line)}
    # CHANGELOG.md has the step: `fingerprints` and `settings` say the same.
    encoder_info = {line for line in gone if re.fullmatch(r"field EncoderInfo \w+|\w+ ServiceInfo encoder", line)}
    assert gone - optional - encoder_info == set()


@pytest.mark.parametrize("kind", ["ours", "chat"])
def test_its_runs_resume_caption_and_report(release, scenes, tmp_path, monkeypatch, capsys, kind):
    """That covers run.json, checkpoints, metric lines, the feature cache, model.json, adapters and findings."""
    settings = ["xe.epochs=1", "rl.steps=30", "rl.log_every=1", "report.rewards=['chrf']"]
    recipe = QUICK
    if kind == "chat":
        settings += [f"--model={save_chat_model(tmp_path / 'chat', 'smolvlm')}", "decoding.max_length=8"]
        recipe = None
    stopped = tmp_path / "stopped"
    finished = tmp_path / "finished"

    def command(run):
        return [*CAPCRITIC, *train_arguments(scenes, run, *settings, recipe=recipe)]

    with start(command(stopped), env=release, cwd=tmp_path) as process:
        wait_for_step(process, stopped, "rl", 2)
        process.terminate()
        process.communicate()
    assert record(stopped)["results"] is None
    subprocess.run(["cp", "-r", stopped, finished], check=True)
    subprocess.run(command(finished), env=release, cwd=tmp_path, check=True)

    with monkeypatch.context() as patch:
        patch.delattr(FeatureCache, "put")  # So the features must come from the release's cache.
        train(scenes, stopped, *settings, recipe=recipe)
    assert "Resuming RL from step" in capsys.readouterr().err
    predictions = json.loads((finished / "predictions" / "test-rl.json").read_text())
    assert json.loads((stopped / "predictions" / "test-rl.json").read_text()) == predictions

    photos = [scenes.parent / row["image_id"] for row in predictions]
    captioner = capcritic.load_captioner(finished / "models" / "rl")
    assert captioner.caption(photos) == [row["caption"] for row in predictions]
    invoke("report", finished, "--out", tmp_path / "again.html")
    assert "chrf" in (tmp_path / "again.html").read_text()
    train(scenes, tmp_path / "further", f"--from={finished}", "rl.steps=1", recipe=None)
    assert record(tmp_path / "further")["results"]["rl"]

    with Service(tmp_path / "store", f"--run={finished}") as service, RewardClient(service.url) as client:
        wait_until(lambda: client.info().reference_set)
        assert client.get_set(client.info().reference_set).images > 30


def test_its_sets_with_photos_and_markers_give_the_same_numbers(release, scenes, judges, hinge_flags, tmp_path):
    references = dict(list(REFERENCES.items())[:20])
    references["0"] = ["<start> a dog runs <end>"]
    photos = sorted(scenes.parent.glob("*.png"))
    images = {
        key: base64.b64encode(photo.read_bytes()).decode() for key, photo in zip(references, photos, strict=False)
    }
    tables = {name: judges[name] for name in ("critic", "image_match")}
    flags = [*hinge_flags, "--rewards=critic,image_match", *flags_of(tables)]
    request = {
        "items": [{"image_id": image_id, "captions": ["a dog runs", "a red circle"]} for image_id in ("0", "1")],
        "rewards": {"cider": 1, "hinge": 1, "critic": 1, "image_match": 1},
    }

    with released_service(release, tmp_path, *flags) as service:
        body = {"references": references, "images": images, "extract": False, "label": "Mine"}
        summary = httpx.post(f"{service.url}/v1/reference-sets", json=body, timeout=99).json()
        request["reference_set"] = summary["reference_set"]
        old = httpx.post(f"{service.url}/v1/score", json=request, timeout=99).json()
    assert summary["format_version"] == 2 and summary["photos"] == 20

    with Service(tmp_path, *flags) as service:
        (listed,) = httpx.get(f"{service.url}/v1/reference-sets").json()["reference_sets"]
        new = httpx.post(f"{service.url}/v1/score", json=request | {"encoder": old["encoder"]}, timeout=99).json()
    assert listed == summary
    for new_item, old_item in zip(new["items"], old["items"], strict=True):
        assert new_item["components"].keys() == old_item["components"].keys()
        for name, values in old_item["components"].items():
            assert new_item["components"][name] == pytest.approx(values, abs=1e-5)
