"""What shows inside a run: its samples, the callback, the warning of reward hacking, and the test of two runs."""

import json
import shutil

import pytest
from runs import QUICK, invoke, train

import capcritic
from capcritic.common.errors import CapcriticError
from capcritic.learner.training.run_log import RunLog


def train_rl(scenes, finished_run, out, **options):
    settings = {"rl.steps": 4, "rl.validate_every": 2, "rl.log_every": 2, **options.pop("settings", {})}
    start = finished_run / "models" / "xe"
    return capcritic.train(scenes, out=out, start=start, recipe=QUICK, backend="inline", settings=settings, **options)


@pytest.mark.parametrize("credit", ["caption", "word"])
def test_samples_have_their_rewards_and_reach_the_callback_and_the_report(scenes, finished_run, tmp_path, credit):
    entries = []
    rewards = {"cider": 1, "rouge_l": 2}
    settings = {"rl.credit": credit, "rl.samples": 3}
    run = train_rl(scenes, finished_run, tmp_path, rewards=rewards, settings=settings, callback=entries.append)

    assert [(entry.stage, entry.step, entry.metrics.keys()) for entry in entries] == [
        ("rl", row["step"], row.keys() - {"format_version", "stage", "step", "time"})
        for row in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    ]
    samples_by_step = RunLog(tmp_path).samples_by_step()
    assert samples_by_step == {entry.step: entry.samples for entry in entries if entry.samples}
    assert list(samples_by_step) == [2, 4]

    scorer = capcritic.Scorer(scenes, rewards="rouge_l", tokenizer="simple")
    for samples in samples_by_step.values():
        assert len(samples) == 3
        assert sum(sample.advantage for sample in samples) == pytest.approx(0, abs=1e-9)
        for sample in samples:
            assert sample.reward == pytest.approx(sample.rewards["cider"] + 2 * sample.rewards["rouge_l"])
            ended = [sample.end_advantage is not None]
            expected = scorer.score([sample.caption], image_ids=[sample.image_id], ended=ended)
            assert [sample.rewards["rouge_l"]] == pytest.approx(expected)
            assert "".join(text for text, _ in sample.token_advantages) == sample.caption
            if credit == "caption":
                assert {advantage for _, advantage in sample.token_advantages} == {round(sample.advantage, 4)}

    page = run.report.read_text()
    section = page[page.index("Training samples") : page.index("Drawn at random")]
    assert section.count("<b>Step ") == 2
    assert section.count("data:image/jpeg") >= 2
    assert 'class="down" style="--shade' in section


def test_a_resumed_run_logs_each_steps_samples_once(scenes, finished_run, tmp_path):
    def crash_at_the_end(entry):
        if entry.step == 4:
            raise ZeroDivisionError

    settings = {"checkpoint.every_seconds": 0}
    with pytest.raises(ZeroDivisionError):
        train_rl(scenes, finished_run, tmp_path / "resumed", settings=settings, callback=crash_at_the_end)
    for name in ("resumed", "whole"):
        train_rl(scenes, finished_run, tmp_path / name, settings=settings)
    assert (tmp_path / "resumed" / "samples.jsonl").read_text() == (tmp_path / "whole" / "samples.jsonl").read_text()


@pytest.fixture(scope="module")
def hacked_run(scenes, finished_run, tmp_path_factory):
    """A run whose reward pays for a word that ruins the captions."""

    def says_and(captions):
        return [caption.split().count("and") for caption in captions]

    out = tmp_path_factory.mktemp("hacked") / "hacked"
    settings = {"rl.steps": 20, "rl.validate_every": 20, "rl.lr": 0.05, "rl.kl_weight": 0, "rl.temperature": 1}
    return train_rl(scenes, finished_run, out, rewards=[says_and], settings=settings).path


@pytest.mark.parametrize(
    ("trained_gain", "untrained_gain", "is_reported"),
    [((1, 2), (-2, -1), True), ((1, 2), (-2, 1), False), ((-1, 2), (-2, -1), False)],
)
def test_the_report_says_when_an_untrained_measure_falls_while_the_trained_one_rises(
    finished_run, tmp_path, trained_gain, untrained_gain, is_reported
):
    run = shutil.copytree(finished_run, tmp_path / "run")
    findings = json.loads((run / "findings.json").read_text())
    for title, (low, high) in {"CIDEr": trained_gain, "ROUGE-L": untrained_gain}.items():
        findings["splits"]["val"]["metrics"][title]["gain"] = {"value": (low + high) / 2, "low": low, "high": high}
    (run / "findings.json").write_text(json.dumps(findings))

    invoke("report", run)
    page = " ".join((run / "report.html").read_text().split())
    assert ("the trained reward rose while ROUGE-L fell" in page) == is_reported


@pytest.mark.parametrize(("trained", "reported"), [("fact_check", "image_match"), ("image_match", "fact_check")])
def test_photos_alone_get_a_reward_for_the_report_that_they_do_not_train_on(
    scenes, finished_run, judges, tiny_fact_check, tmp_path, trained, reported
):
    photos = shutil.copytree(scenes.parent, tmp_path / "photos", ignore=shutil.ignore_patterns("*.json*", ".*"))
    settings = {"rl.steps": 1, "rl.batch_size": 2, "image_match": judges["image_match"], **tiny_fact_check}
    start = finished_run / "models" / "xe"
    recipe = tmp_path / "empty.toml"
    recipe.write_text("[decoding]\nmax_length = 6\n")
    out = tmp_path / "run"
    capcritic.train(photos, out=out, start=start, recipe=recipe, rewards=trained, backend="inline", settings=settings)
    findings = json.loads((out / "findings.json").read_text())
    assert findings["splits"]["val"]["metrics"].keys() == {trained, reported}


def test_two_runs_are_compared_as_their_predictions_are(hacked_run, finished_run, scenes, capsys):
    invoke("compare", finished_run, hacked_run, "--json")
    printed = json.loads(capsys.readouterr().out)

    for split in ("val", "test"):
        best_model = capcritic.load_captioner(finished_run).card.stage
        files = [finished_run / f"predictions/{split}-{best_model}.json", hacked_run / f"predictions/{split}-rl.json"]
        with pytest.warns(capcritic.CapcriticWarning):
            expected = capcritic.compare(*files, scenes, tokenizer="simple").scores["CIDEr"]
        cider = printed[split]["scores"]["CIDEr"]
        assert (cider["a"], cider["b"]) == pytest.approx((expected.a, expected.b))
        assert cider["interval"][0] < cider["difference"] < cider["interval"][1]

    invoke("compare", finished_run, hacked_run)
    assert f"B: {hacked_run}, its RL model" in capsys.readouterr().out
    with pytest.raises(CapcriticError, match="only --json"):
        invoke("compare", finished_run, hacked_run, "--metrics=meteor")


def test_runs_are_compared_on_the_photos_that_they_share_whatever_their_names(finished_run, scenes, tmp_path):
    def run_with_validation(name, validation_ids):
        folder = tmp_path / f"{name}-data"
        folder.mkdir()
        lines = []
        for number, row in enumerate(map(json.loads, scenes.read_text().splitlines())):
            shutil.copy(scenes.with_name(row["image"]), folder / f"{60 - number}.png")
            split = "val" if row["image"] in validation_ids else "train"
            lines.append(json.dumps({"image": f"{60 - number}.png", "captions": row["captions"], "split": split}))
        (folder / "captions.jsonl").write_text("\n".join(lines[::-1]))
        train(folder, tmp_path / name, f"--from={finished_run / 'models' / 'xe'}", "rl.steps=1")
        return tmp_path / name

    first_ids = [row["image_id"] for row in json.loads((finished_run / "predictions/val-rl.json").read_text())]
    other_ids = sorted({photo.name for photo in scenes.parent.glob("*.png")} - set(first_ids))[:3]
    overlapping = run_with_validation("overlapping", first_ids[:4] + other_ids)
    apart = run_with_validation("apart", other_ids)

    invoke("report", finished_run, overlapping, apart, "--out", tmp_path / "all.html")
    page = (tmp_path / "all.html").read_text()
    assert page.count("shared images") == 1
    assert "4 shared images" in page
    assert "share no validation or test photos" in page
