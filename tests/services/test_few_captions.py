"""Training where some photos have no captions, or none has."""

import json
import shutil

import pytest
from runs import metrics, outcome, record, train
from tiny_chat import save_chat_model
from tiny_judges import flags_of

import capcritic
from capcritic.common.errors import SettingError
from capcritic.learner.training import length_probe

SHORT = ("xe.epochs=1", "rl.steps=4", "rl.validate_every=4")


@pytest.fixture(scope="module")
def bare(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare") / "photos"
    return shutil.copytree(scenes.parent, folder, ignore=shutil.ignore_patterns("*.jsonl"))


@pytest.fixture(scope="module")
def partly(scenes, bare, tmp_path_factory):
    """Every other photo has a sidecar."""
    folder = shutil.copytree(bare, tmp_path_factory.mktemp("partly") / "photos")
    for row in map(json.loads, scenes.read_text().splitlines()[::2]):
        (folder / row["image"]).with_suffix(".json").write_text(json.dumps(row["captions"]))
    return folder


@pytest.fixture
def from_xe(finished_run):
    # The report of photos alone would otherwise load a real model.
    return (f"--from={finished_run / 'models' / 'xe'}", "rl.steps=2", "report.rewards=[]")


@pytest.mark.parametrize(
    ("flags", "rewards"),
    [
        (["fact_check=2"], {"fact_check": 2}),
        (["fact_check=2", "cider=0"], {"fact_check": 2}),
        (["cider=0"], {"fact_check": 1}),
        (["repetition_penalty=0.5"], {"fact_check": 1, "repetition_penalty": 0.5}),
        (["repetition_penalty=0.5", "cider=0"], {"repetition_penalty": 0.5}),
    ],
)
def test_on_photos_alone_a_reward_adds_to_the_default_for_photos(
    bare, tiny_fact_check, from_xe, tmp_path, flags, rewards
):
    table = flags_of(tiny_fact_check) if "fact_check" in rewards else []
    train(bare, tmp_path / "run", *from_xe, *(f"--reward={flag}" for flag in flags), *table)
    assert record(tmp_path / "run")["recipe"]["rl"]["rewards"] == rewards
    assert rewards.keys() <= record(tmp_path / "run")["results"]["rl"]["test"].keys()


def test_on_photos_alone_only_a_reward_that_was_named_is_refused(bare, tiny_fact_check, from_xe, tmp_path):
    with pytest.raises(SettingError, match=r"these need some: the reward chrf\.$"):
        train(bare, tmp_path / "run", *from_xe, "--reward=chrf", *flags_of(tiny_fact_check))


def test_a_reward_that_reads_only_captions_trains_on_photos_alone_over_http_too(bare, from_xe, service, tmp_path):
    for name, backend in (("inline", "inline"), ("http", service.url)):
        train(bare, tmp_path / name, *from_xe, "rl.rewards={repetition_penalty=1}", rewards=backend)
    assert outcome(tmp_path / "http")["models"] == outcome(tmp_path / "inline")["models"]


@pytest.mark.parametrize("flags", [[], ["--reward=repetition_penalty"]])
def test_uncaptioned_photos_are_left_out_where_no_reward_can_judge_them(partly, tmp_path, capsys, flags):
    train(partly, tmp_path / "run", *SHORT, *flags)
    said = capsys.readouterr().err
    assert "30 of 60 images have no caption" in said and "They are left out" in said
    assert "Images: 24 train, 3 val, 3 test" in said


def test_each_photo_gets_the_rewards_that_it_can(partly, tmp_path):
    seen = {"with": set(), "without": set()}

    def with_references(captions, references, image_ids):
        assert all(references)
        seen["with"].update(image_ids)
        return [len(caption) / 100 for caption in captions]

    def by_photo(captions, images, image_ids):
        assert [path.rpartition("/")[2] for path in images] == image_ids
        seen["without"].update(image_ids)
        return [caption.count("a") / 10 for caption in captions]

    settings = {"xe.epochs": 1, "rl.steps": 27, "rl.batch_size": 2, "rl.log_every": 3, "rl.validate_every": 27}
    settings |= {"encoder.model": "scratch", "model.hidden_size": 8, "rl.xe_weight": 0.1, "rl.balance": True}
    options = {"rewards": {"cider": 1, with_references: 1, by_photo: 1}, "backend": "inline", "settings": settings}
    capcritic.train(partly, out=tmp_path / "run", **options)
    assert seen["without"] == {photo.name for photo in partly.glob("*.png")}
    assert seen["with"] == {f"{sidecar.stem}.png" for sidecar in partly.glob("*.json")}
    assert any("reward_cider" in line for line in metrics(tmp_path / "run"))


@pytest.fixture(scope="module")
def wordy_model(tmp_path_factory):
    """Its weights are random, so it seldom ends a caption."""
    return save_chat_model(tmp_path_factory.mktemp("chat"), "llava")


def train_on_length(bare, model, run, **settings):
    def length(captions):
        return [len(caption) / 100 for caption in captions]

    settings |= {"rl.steps": 2, "rl.batch_size": 2, "rl.lr": 0.05, "rl.log_every": 1, "decoding.beam": 1}
    settings["report.rewards"] = []
    return capcritic.train(bare, out=run, model=model, rewards=[length], backend="inline", settings=settings)


def test_without_xe_the_limit_is_fitted_to_what_the_model_writes(bare, wordy_model, tmp_path, monkeypatch):
    monkeypatch.setattr(length_probe, "MAX_FITTED_LENGTH", 60)
    train_on_length(bare, wordy_model, tmp_path / "run")
    assert 40 < record(tmp_path / "run")["recipe"]["decoding"]["max_length"] <= 60
    assert record(tmp_path / "run")["recipe"]["rl"]["micro_batches"] == 1, "a chat model splits its own batches"


def test_captions_that_are_cut_off_are_logged_reported_and_never_better(bare, wordy_model, tmp_path):
    run = train_on_length(bare, wordy_model, tmp_path / "run", **{"decoding.max_length": 3})
    assert record(run.path)["recipe"]["decoding"]["max_length"] == 3
    assert metrics(run.path)[0]["cut_off"] > 0.5 and metrics(run.path)[-1]["val_cut_off"] > 0.5
    assert run.scores["rl"]["val"]["cut_off"] > 0.5 and "cut off" in repr(run)

    findings = json.loads((run.path / "findings.json").read_text())
    for split in findings["splits"].values():
        (scored,) = split["metrics"].values()
        scored["gain"] = {"value": 2, "low": 1, "high": 3}
    (run.path / "findings.json").write_text(json.dumps(findings))
    run.report.unlink()
    page = train_on_length(bare, wordy_model, run.path, **{"decoding.max_length": 3}).report.read_text()
    assert "Cut off at the length limit" in page and "captions suffer from" in page
    assert "higher, but flawed" in page and "<small>better</small>" not in page
