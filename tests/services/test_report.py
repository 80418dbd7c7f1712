"""`capcritic report`, and the page that training leaves."""

import json
import os
import shutil
from html.parser import HTMLParser

import pytest
from browser import browser_page
from hypothesis import given
from hypothesis import strategies as st
from runs import invoke, metrics, record, train

import capcritic
from capcritic.common.errors import CapcriticError
from capcritic.services.recipes import build_recipe
from capcritic.services.report.charts import build_charts
from capcritic.services.report.history import RunHistory
from capcritic.services.report.independence import shares_a_model
from capcritic.services.report.layout import Axis

HOSTILE = "<script>document.title='ran'</script> \"><img src=x onerror=alert(1)> {{ 7 * 7 }} " + "long" * 40
FILE_NAME = "\"'><b id=injected>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def hostile_run(scenes, finished_run, tmp_path_factory):
    """Its name, its photos' names and a caption of each hold markup. Its data is then deleted."""
    folder = tmp_path_factory.mktemp("hostile")
    (folder / "data").mkdir()
    with (folder / "data" / "captions.jsonl").open("w") as listing:
        for row in map(json.loads, scenes.read_text().splitlines()):
            shutil.copy(scenes.parent / row["image"], folder / "data" / (FILE_NAME + row["image"]))
            captions = [HOSTILE, *row["captions"]]
            print(json.dumps({"image": FILE_NAME + row["image"], "captions": captions}), file=listing)
    run = folder / "<script>run"
    train(folder / "data" / "captions.jsonl", run, f"--from={finished_run}/models/xe", "rl.steps=3")
    shutil.rmtree(folder / "data")
    return run


def test_the_findings_are_the_runs_own_scores(finished_run):
    findings, text = json.loads((finished_run / "findings.json").read_text()), Page(finished_run / "report.html").text
    for split in ("val", "test"):
        for model, scores in record(finished_run)["results"].items():
            found = findings["splits"][split]["metrics"]["CIDEr"]["by_model"][model]
            assert found["low"] < found["value"] == pytest.approx(scores[split]["cider"])
            assert found["high"] > found["value"]
            assert f"{100 * found['low']:.1f} to {100 * found['high']:.1f}" in text


def test_the_page_shows_scores_times_100_and_says_so_once(finished_run):
    findings = json.loads((finished_run / "findings.json").read_text())
    words = " ".join(Page(finished_run / "report.html").text.split())
    assert words.count("times 100") == 1

    validation = findings["splits"]["val"]
    gain = validation["metrics"]["CIDEr"]["gain"]
    assert f"{100 * gain['value']:+.1f} {100 * gain['low']:+.1f} to {100 * gain['high']:+.1f}" in words
    exhibit = findings["gallery"]["Drawn at random"][0]
    assert f"RL {100 * exhibit['cider']['rl']:.1f} {exhibit['captions']['rl']}" in words

    # Percentages and lengths are not scores.
    repetition = validation["shares"]["Repeated pairs"]["by_model"]["xe"]["value"]
    assert f"Repeated pairs {repetition:.1%}" in words
    assert f"Words per caption {validation['style']['xe']['length']:.1f}" in words


@pytest.mark.parametrize(
    ("stage", "name", "title", "factor"),
    [
        ("xe", "val_cider", "Validation CIDEr", 100),
        ("rl", "val_cider", "Validation CIDEr", 100),
        ("xe", "loss", "Loss per token", 1),
        ("rl", "reward", "Training reward, not scaled", 1),
        ("rl", "val_length", "Words per validation caption", 1),
    ],
)
def test_only_the_curves_of_validation_scores_are_scaled(finished_run, stage, name, title, factor):
    run = RunHistory(finished_run, "")
    charts = {(chart.stage, chart.title): chart for chart in build_charts([run])}
    chart = charts[stage, title]
    expected_heights = [chart.y.position(factor * value) for _, value in run.curve(stage, name)]
    assert [height for _, height in chart.lines[0].points] == expected_heights


@pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
def test_every_reward_that_was_trained_on_has_a_gain_and_an_interval(finished_run, scenes, judges, tmp_path):
    def brevity(captions):
        return [1 / (1 + len(caption)) for caption in captions]

    rewards = {"cider": 1, "chrf": 1, "image_match": 1, brevity: 1}
    settings = {"rl.steps": 2, "image_match.model": judges["image_match"]["model"]}
    start = finished_run / "models" / "xe"
    run = capcritic.train(
        scenes, out=tmp_path / "run", start=start, rewards=rewards, backend="inline", settings=settings
    )
    page = Page(run.report).text
    splits = json.loads((run.path / "findings.json").read_text())["splits"]
    assert splits.keys() == {"val", "test"}
    for name in ("chrf", "image_match", "brevity"):
        for split in splits.values():
            (scored,) = (scored for title, scored in split["metrics"].items() if title.endswith(name))
            assert scored["gain"]["low"] <= scored["gain"]["value"] <= scored["gain"]["high"]
        (logged,) = (score for title, score in run.scores["rl"]["val"].items() if title.endswith(name))
        (found,) = (scored for title, scored in splits["val"]["metrics"].items() if title.endswith(name))
        assert found["by_model"]["rl"]["value"] == pytest.approx(logged, abs=1e-5)
        assert f"{name} trained on" in page
    (on_test,) = (line for line in repr(run).splitlines() if line.startswith("test RL"))
    assert f"{100 * splits['test']['metrics']['chrf']['by_model']['rl']['value']:.1f}" in on_test.split()


@pytest.mark.parametrize(
    ("settings", "measure", "is_shared"),
    [
        ({}, "critic", False),
        ({"rl.rewards": {"hinge": 1}}, "critic", True),
        ({"rl.rewards": {"hinge": 0, "cider": 1}}, "critic", False),
        ({"rl.rewards": {"hinge": 1}, "hinge.encoder": "another"}, "critic", False),
        ({"encoder.model": "mine@v2", "image_match.model": "mine"}, "image_match", True),
        ({"model.pretrained": "HuggingFaceTB/SmolVLM-500M-Instruct"}, "fact_check", True),
        ({"model.pretrained": "another"}, "fact_check", False),
        ({"rl.rewards": {"mine:reward": 1}}, "mine:other", False),
    ],
)
def test_a_measure_is_not_independent_if_it_shares_a_model_with_the_captioner_or_a_reward(settings, measure, is_shared):
    assert shares_a_model(build_recipe({}, "the test", list(settings.items())), measure) == is_shared


def test_the_gallery_has_the_largest_changes(finished_run, scenes, tmp_path):
    run, rows = shutil.copytree(finished_run, tmp_path / "run"), map(json.loads, scenes.read_text().splitlines())
    truth, path = {row["image"]: row["captions"][0] for row in rows}, run / "predictions" / "val-rl.json"
    ids = [row["image_id"] for row in json.loads(path.read_text())]
    changed = [{"image_id": each, "caption": truth[each] if at % 3 else "nothing"} for at, each in enumerate(ids)]
    path.write_text(json.dumps(changed))
    (run / "findings.json").unlink()
    train(scenes, run)

    findings = json.loads((run / "findings.json").read_text())
    xe, rl = (
        capcritic.evaluate(run / "predictions" / f"val-{model}.json", scenes, tokenizer="simple")
        for model in ("xe", "rl")
    )
    bleu = findings["splits"]["val"]["metrics"]["BLEU-4"]
    assert bleu["gain"]["value"] == pytest.approx(rl.scores["Bleu_4"] - xe.scores["Bleu_4"])
    gains = sorted((rl.per_image[key]["CIDEr"] - xe.per_image[key]["CIDEr"] for key in xe.per_image), reverse=True)
    for title, sign in (("Largest gains", 1), ("Largest losses", -1)):
        shown = [each["cider"]["rl"] - each["cider"]["xe"] for each in findings["gallery"][title]]
        assert shown == pytest.approx([gain for gain in gains[::sign][:4] if sign * gain > 0])


def test_the_time_adds_up(finished_run):
    seconds, lines = RunHistory(finished_run, "").seconds, metrics(finished_run)
    assert seconds["XE steps"] == pytest.approx(sum(x.get("step_seconds", 0) for x in lines if x["stage"] == "xe"))
    assert seconds.keys() >= {"Image features", "RL steps, including rewards", "Validation", "Final predictions"}
    in_the_stages = seconds["XE steps"] + seconds["RL steps, including rewards"] + seconds["Validation"]
    assert in_the_stages < lines[-1]["time"] - lines[0]["time"] + 5


def test_waiting_for_rewards_is_shown_only_if_they_were_computed_elsewhere(finished_run):
    run = RunHistory(finished_run, "")
    inline = run.seconds
    assert "Waiting for rewards" not in inline

    run.record.environment["rewards"] = "ray"
    on_ray = run.seconds
    assert on_ray["RL steps"] + on_ray["Waiting for rewards"] == pytest.approx(inline["RL steps, including rewards"])


def test_users_text_stays_text_and_nothing_is_fetched(hostile_run, finished_run, tmp_path):
    invoke("report", hostile_run, finished_run, "--out", tmp_path / "both.html")
    page = Page(tmp_path / "both.html")
    assert all(text in page.text for text in (HOSTILE, FILE_NAME, "<script>run", "rl.steps: 3 -> 40"))
    assert "script" not in {tag for tag, _ in page.tags} and str(hostile_run) not in page.text
    assert not any(name.startswith("on") or name == "id" for _, attributes in page.tags for name in attributes)
    links = [attributes[name] for _, attributes in page.tags for name in ("src", "href") if name in attributes]
    assert len(links) > 8 and all(link.startswith("data:") for link in links)


def test_a_run_without_findings_or_results_says_what_it_lacks(finished_run, scenes, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "findings.json").unlink()
    invoke("report", run)
    text = Page(run / "report.html").text
    assert "Repeat its train command" in text
    assert f"RL {100 * record(run)['results']['rl']['val']['cider']:.1f}." in text
    train(scenes, run)
    assert Page(run / "report.html").text == Page(finished_run / "report.html").text

    (run / "findings.json").unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"results": None}))
    for _ in range(2):
        invoke("report", run)
        assert "has not finished" in Page(run / "report.html").text
        (run / "metrics.jsonl").unlink(missing_ok=True)


def test_what_is_not_a_run_or_a_page_is_refused(finished_run, tmp_path):
    for arguments, message in [
        ([tmp_path], "is not a run"),
        ([tmp_path / "absent"], "does not exist"),
        ([finished_run, "--out", finished_run / "run.json"], "ends in .html"),
    ]:
        with pytest.raises(CapcriticError, match=message):
            invoke("report", *arguments)


@given(st.lists(st.floats(-1e9, 1e9, width=32), min_size=1, max_size=5))
def test_an_axis_holds_its_values_with_a_few_ticks(values):
    axis = Axis.covering(min(values), max(values), 0, 100)
    assert 2 <= len(axis.ticks) <= 7 and all(0 <= axis.position(value) <= 100 for value in values)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser(hostile_run, finished_run, tmp_path, width):
    invoke("report", hostile_run, finished_run, "--out", tmp_path / "both.html")
    with browser_page(width, 900) as page:
        noticed = []
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda what: noticed.append(str(what)))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or noticed.append(request.url))
        page.context.set_offline(True)
        page.goto((tmp_path / "both.html").as_uri())
        assert page.get_by_text(HOSTILE).first.is_visible() and page.title().endswith("capcritic")
        assert not noticed and page.locator("script, #injected").count() == 0
        assert page.evaluate("document.images.length >= 8 && [...document.images].every(each => each.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("figure svg").first.bounding_box()["width"] > 220
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/report-{width}.png", full_page=True)


@pytest.mark.parametrize(
    ("padding", "verdict"), [("", "better"), (" with a", "flawed"), (" a man in a man in a man", "flawed")]
)
def test_a_gain_beside_bad_endings_or_repetition_is_not_called_better(finished_run, scenes, tmp_path, padding, verdict):
    run = shutil.copytree(finished_run, tmp_path / "run")
    truths = {row["image"]: max(row["captions"], key=len) for row in map(json.loads, scenes.read_text().splitlines())}
    for path in (run / "predictions").iterdir():
        rows = json.loads(path.read_text())
        texts = (truths[row["image_id"]] + padding if "rl" in path.name else "one zebra" for row in rows)
        path.write_text(json.dumps([row | {"caption": text} for row, text in zip(rows, texts, strict=True)]))
    (run / "findings.json").unlink()
    train(scenes, run)
    page = Page(run / "report.html")
    assert {attributes.get("class") for tag, attributes in page.tags if tag == "td"} & {"better", "flawed"} == {verdict}
    assert ("suffer from" in page.text) == (verdict == "flawed")
