"""`capcritic train --model` with a chat model, and the examples that train one without our learner."""

import csv
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from runs import CAPCRITIC, ROOT, invoke, metrics, outcome, record, start, train, train_arguments, wait_for_step
from tiny_chat import plain_chat_model, save_chat_model
from tiny_judges import flags_of

import capcritic
from capcritic.common.errors import SettingError, StorageError
from capcritic.common.readers.examples import read_examples
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner

SHORT = "xe.epochs=1 xe.lr=1e-2 xe.log_every=1 decoding.max_length=12 rl.steps=4 rl.lr=1e-3 rl.log_every=1".split()
SHORT += ["report.rewards=['chrf']"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), "llava-next")


@pytest.fixture(scope="module")
def run(scenes, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train(scenes, folder, f"--model={model}", *SHORT, "rl.kl_weight=0.1", recipe=None)
    return folder


def first_prediction(run, scenes):
    row = json.loads((run / "predictions" / "val-rl.json").read_text())[0]
    return next(scenes.parent.glob(f"{row['image_id'].removesuffix('.png')}.png")), row["caption"]


def test_only_an_adapter_is_trained_and_kept(run):
    losses = [line["loss"] for line in metrics(run) if line["stage"] == "xe" and "loss" in line]
    assert losses[-1] < 0.9 * losses[0]
    for path in [*run.glob("checkpoints/*"), *run.glob("models/*/*.safetensors")]:
        names = [name for name in safetensors.torch.load_file(path) if "model." in name]
        assert names and all("lora_" in name for name in names)
    divergences = [line["kl"] for line in metrics(run) if "kl" in line]
    assert divergences[0] == pytest.approx(0, abs=1e-4) and abs(divergences[-1]) > 1e-3  # It is held to the XE model.


def test_the_report_has_three_models_and_a_reward_that_was_not_trained_on(run):
    assert [*record(run)["results"]] == ["start", "xe", "rl"]
    chrf = json.loads((run / "findings.json").read_text())["splits"]["val"]["metrics"]["chrf"]
    start, xe, rl = (each["value"] for each in chrf["by_model"].values())
    assert (chrf["gain"]["value"], chrf["overall"]["value"]) == pytest.approx((rl - xe, rl - start)) and start != xe
    page = (run / "report.html").read_text()
    assert "<th>RL over Start</th>" in page and "<th>chrf</th>" in page


def test_it_captions_alike_as_an_adapter_and_exported(run, scenes, tmp_path):
    photo, caption = first_prediction(run, scenes)
    invoke("export", run / "models" / "rl", merged := tmp_path / "merged")
    assert not [*merged.glob("adapter*")] and "lora" not in str(plain_chat_model(merged))
    assert [capcritic.load_captioner(each).caption(photo) for each in (run / "models" / "rl", merged)] == [caption] * 2
    with pytest.raises(StorageError, match="exists"):
        invoke("export", run, merged)


def test_threads_can_share_a_captioner(run, scenes):
    photos = sorted(scenes.parent.glob("*.png"))[:12]
    captioner = capcritic.load_captioner(run / "models" / "rl")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(captioner.caption, photos)) == [captioner.caption(photo) for photo in photos]


def test_a_step_that_runs_out_of_memory_is_taken_again_in_smaller_parts(scenes, model, tmp_path, monkeypatch, capsys):
    next_token_log_probs = ChatCaptioner.next_token_log_probs

    def needs_a_quarter(captioner, *arguments):
        log_probs = next_token_log_probs(captioner, *arguments)
        if captioner.memory_share > 0.25:
            log_probs.sum().backward()  # The gradient of a failed attempt must not count.
            raise torch.OutOfMemoryError
        return log_probs

    settings = (f"--model={model}", *SHORT, "xe.epochs=0", "rl.steps=1", "--reward=chrf")
    train(scenes, tmp_path / "roomy", *settings, recipe=None)
    monkeypatch.setattr(ChatCaptioner, "next_token_log_probs", needs_a_quarter)
    train(scenes, tmp_path / "tight", *settings, recipe=None)
    assert capsys.readouterr().err.count("split into smaller parts") == 2
    assert outcome(tmp_path / "tight") == outcome(tmp_path / "roomy")


def test_our_own_captioner_cannot_be_exported(finished_run, tmp_path):
    with pytest.raises(StorageError, match="--model"):
        invoke("export", finished_run, tmp_path / "out")


def test_all_of_the_text_half_can_be_trained_and_then_gone_on_from(scenes, model, tmp_path):
    cache = f"--cache={tmp_path}"
    train(scenes, run := tmp_path / "run", f"--model={model}", *SHORT, "model.lora_rank=0", cache, recipe=None)
    before, after = (plain_chat_model(each).state_dict() for each in (model, run / "models" / "rl"))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name}
    assert not any("vision" in name for path in run.glob("checkpoints/*") for name in safetensors.torch.load_file(path))
    train(scenes, tmp_path / "more", f"--from={run}", "rl.steps=1", cache, recipe=None)
    assert len([*tmp_path.glob("features/*/*")]) == 2  # The photos' vectors and the prompt's tokens, once each.
    train(scenes, tmp_path / "by-name", f"--from={run}", "rl.steps=1", "report.rewards=[]", cache, recipe="pretrained")


def test_photos_with_no_captions_get_the_kl_term(scenes, model, tiny_fact_check, tmp_path):
    shutil.copytree(scenes.parent, tmp_path / "photos", ignore=lambda _, names: [n for n in names if n[-4:] != ".png"])
    settings = (f"--model={model}", *flags_of(tiny_fact_check), "rl.steps=2")
    train(tmp_path / "photos", tmp_path / "run", *settings, "decoding.max_length=6", recipe=None)
    assert [*record(tmp_path / "run")["results"]] == ["start", "rl"]
    assert any("kl" in line and "reward_fact_check" in line for line in metrics(tmp_path / "run"))


@pytest.mark.slow
def test_two_learners_train_an_adapter_on_meteor_over_ray(scenes, model, tmp_path):
    settings = (f"--model={model}", *SHORT, "--learners=2", "--reward=meteor")
    command = [*CAPCRITIC, *train_arguments(scenes, tmp_path / "run", *settings, rewards="ray", recipe=None)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [*record(tmp_path / "run")["results"]] == ["start", "xe", "rl"]
    assert any(line.get("reward_meteor", 0) > 0 for line in metrics(tmp_path / "run"))


@pytest.mark.system
def test_a_killed_run_resumes_to_the_same_weights(scenes, model, tmp_path, capsys):
    settings = (f"--model={model}", *SHORT, "rl.steps=16", "rl.kl_weight=0.1", "checkpoint.every_seconds=0")
    train(scenes, tmp_path / "unbroken", *settings, recipe=None)
    with start([*CAPCRITIC, *train_arguments(scenes, tmp_path / "run", *settings, recipe=None)]) as process:
        wait_for_step(process, tmp_path / "run", "rl", 3)
        process.kill()
    train(scenes, tmp_path / "run", *settings, recipe=None)
    assert "Resuming RL" in capsys.readouterr().err and outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("xe.finetune_encoder=true", "stays frozen"),
        ("model.image_options={tiles=3}", "no option 'tiles'"),
        ("model.prompt=a <image> dog", "Cannot use"),
        ("report.rewards=['critik']", "no reward 'critik'"),
    ],
)
def test_what_cannot_work_fails_before_training(scenes, model, tmp_path, setting, message):
    with pytest.raises(SettingError, match=message):
        train(scenes, tmp_path / "run", f"--model={model}", *SHORT, setting, recipe=None)
    assert not (tmp_path / "run").exists()


def test_a_small_data_set_is_told_of_a_pretrained_model(scenes, tmp_path, capsys):
    train(scenes, tmp_path / "my run", "rl.steps=0", "xe.epochs=1")
    assert f"--model HuggingFaceTB/SmolVLM-256M-Instruct --out '{tmp_path}/my run-smolvlm'" in capsys.readouterr().err


@pytest.mark.system
@pytest.mark.parametrize("script", ["grpo_with_trl.py", "scst_by_hand.py"])
def test_an_example_trains_an_adapter(scenes, tmp_path, script):
    (photos := tmp_path / "photos").mkdir()
    examples = read_examples(scenes)[:16]
    with (photos / "captions.csv").open("w", newline="") as file:
        rows = [(shutil.copy(each.path, photos) and each.path.name, each.captions[0]) for each in examples]
        csv.writer(file).writerows([("image", "caption"), *rows])
    model = save_chat_model(tmp_path / "model", "smolvlm")
    command = [sys.executable, ROOT / "examples" / script, photos, tmp_path / "out", f"--model={model}", "--steps=3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    weights = safetensors.torch.load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert any(each.any() for name, each in weights.items() if "lora_B" in name)
