"""`fact_check`, `rubric`, `caption_qa` and `chair` in every interface: evaluate, train, serve and the adapters."""

import csv
import html
import json
import re
import shutil
from pathlib import Path

import httpx
import pytest
from judge_server import JudgeServer
from runs import contents, invoke, metrics, outcome, record, train
from servers import Service

import capcritic
from capcritic.adapters import TrlReward, compute_score
from capcritic.common.errors import RewardError, SettingError
from capcritic.common.readers.examples import read_examples

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
SHAPES = ["circle", "square", "triangle", "cross"]
QUESTION = "{photo} How well does {caption} name the {objects}?"
SHORT_RUN = ("rl.steps=2", "rl.batch_size=2", "rl.validate_every=2")


def disbelieves_unicorns(text):
    if text.endswith("Answer yes or no."):
        return {"Yes": 0.1, "No": 0.9} if "unicorn" in text else {"Yes": 0.9, "No": 0.1}
    return {"1": 1 / len(text), "5": 0.2, "A": 0.2, "B": 1 / len(text)}


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPCRITIC_CACHE", str(tmp_path / "cache"))
    with JudgeServer(disbelieves_unicorns) as server:
        yield server


@pytest.fixture(scope="module")
def records(scenes):
    """The drawn scenes, with the columns that `chair` and `caption_qa` read."""
    rows = []
    for example in read_examples(scenes):
        objects = [shape for shape in SHAPES if shape in " ".join(example.captions)]
        question = {"question": "Which shape is there?", "options": [objects[0], "star"], "answer": "A"}
        rows.append(
            {"image": str(example.path), "captions": example.captions, "objects": objects, "questions": [question]}
        )
    return rows


@pytest.fixture(scope="module")
def folder(records, tmp_path_factory):
    """A folder with the labelled scenes, the same without their captions, and a synonym file."""
    folder = tmp_path_factory.mktemp("labelled")
    write_lines(folder / "captioned.jsonl", records)
    write_lines(folder / "uncaptioned.jsonl", [{key: row[key] for key in row.keys() - {"captions"}} for row in records])
    (folder / "synonyms.txt").write_text("\n".join([*SHAPES, "unicorn"]))
    return folder


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def settings_of_all_four(judge, folder):
    urls = [f"{name}.url={judge.url}" for name in ("fact_check", "rubric", "caption_qa")]
    return [*urls, f"rubric.question={QUESTION}", f"chair.synonyms={folder / 'synonyms.txt'}"]


def as_flags(settings):
    return [f"--set={setting}" for setting in settings]


def write_system(path, records, invents_in):
    """Writes a system whose first captions invent a unicorn. It names each photo by its file's name alone."""
    rows = []
    for number, row in enumerate(records[:20]):
        invention = " A <b>unicorn</b> flies." if number < invents_in else ""
        caption = f"There is a {row['objects'][0]}.{invention}"
        rows.append({**row, "image": row["image"].rpartition("/")[2], "caption": caption})
        del rows[-1]["captions"]
    return write_lines(path, rows)


def test_evaluate_needs_no_references_and_its_page_marks_false_claims(judge, folder, records, scenes, tmp_path, capsys):
    system = write_system(tmp_path / "system.jsonl", records, invents_in=5)
    flags = ["--metrics", "fact_check", "rubric", "caption_qa", "chair", *as_flags(settings_of_all_four(judge, folder))]
    outputs = ["--json", "--html", tmp_path / "page.html", "--per-image", tmp_path / "images.csv"]
    invoke("evaluate", system, "--images", scenes.parent, *flags, *outputs)

    result = json.loads(capsys.readouterr().out)
    assert result["scores"]["fact_check.hallucination"] == result["scores"]["chair.CHAIRi"] == 5 / 25
    assert {"rubric", "caption_qa"} < result["scores"].keys()
    assert "refs:none" in result["signature"]
    with (tmp_path / "images.csv").open() as file:
        assert [float(row["chair.CHAIRs"]) for row in csv.DictReader(file)] == [1] * 5 + [0] * 15

    page = (tmp_path / "page.html").read_text()
    assert f"<mark>{html.escape('A <b>unicorn</b> flies')}</mark>" in page
    assert re.search(r"(?s)Most often invented.*unicorn</bdi></mark>.{0,40}5&nbsp;of&nbsp;5", page)
    assert "data:image/jpeg;base64" in page


def test_compare_calls_the_system_with_fewer_inventions_better(judge, records, scenes, tmp_path, capsys):
    systems = [write_system(tmp_path / f"{count}.jsonl", records, count) for count in (15, 0, 8)]
    flags = ["--metrics=fact_check", f"--set=fact_check.url={judge.url}", "--images", scenes.parent]
    invoke("compare", *systems[:2], *flags)
    assert re.search(r"fact_check\.hallucination +42\.86 +0\.00 .* B is better", capsys.readouterr().out)

    invoke("compare", *systems, *flags, "--no-references")
    assert re.search(r"(?m)^\| 0 +\| +\*\*[\d.]+\*\*† +\| +\*\*0\.0+\*\*†", capsys.readouterr().out)
    invoke("compare", *systems, *flags)
    assert "If it is one more system, give --no-references" in capsys.readouterr().err


def test_photos_without_a_sidecar_are_counted_and_a_page_quotes_captions_whole(judge, records, tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    for number, row in enumerate(records[:4]):
        photo = Path(shutil.copy(row["image"], tmp_path / "photos"))
        if number:
            photo.with_suffix(".txt").write_text("A black/white/grey circle.")
    flags = ["--metrics=fact_check", f"--set=fact_check.url={judge.url}", "--html", tmp_path / "page.html"]
    invoke("evaluate", tmp_path / "photos", *flags)

    page = html.unescape((tmp_path / "page.html").read_text())
    assert "<p>photos has 4 photos, and only 3 have a caption" in page
    assert "is the same, 'A black/white/grey circle.'" in page


def test_a_dry_run_refuses_a_reward_that_could_not_run(scenes):
    with pytest.raises(SettingError, match="rubric needs your question"):
        capcritic.train(scenes, rewards="rubric", dry_run=True)


def test_a_metric_that_needs_references_says_so():
    with pytest.raises(SettingError, match="No references are given, and these metrics need them: Bleu_1"):
        capcritic.evaluate({1: "a dog"})


def test_train_on_all_four_with_photos_and_columns_but_no_captions(judge, folder, finished_run, tmp_path):
    added = ["--reward=rubric", "--reward=caption_qa", "--reward=chair", *settings_of_all_four(judge, folder)]
    train(folder / "uncaptioned.jsonl", tmp_path / "run", f"--from={finished_run}", *SHORT_RUN, *added, recipe=None)

    assert list(record(tmp_path / "run")["recipe"]["rl"]["rewards"]) == ["fact_check", "rubric", "caption_qa", "chair"]
    logged = set().union(*metrics(tmp_path / "run"))
    for name in ("fact_check.hallucination", "rubric", "caption_qa.unanswered", "chair.recall"):
        assert any(key.endswith(name) for key in logged)


def test_a_failed_judge_stops_the_run_which_resumes_and_pays_nothing_twice(
    judge, scenes, finished_run, tmp_path, monkeypatch
):
    def run(out, url, *more):
        settings = ["rl.steps=6", "rl.batch_size=2", "--reward=fact_check", "fact_check.retries=0", *more]
        train(scenes, tmp_path / out, f"--from={finished_run}", f"fact_check.url={url}", *settings, recipe=None)

    def fail_from_the_fourth_step(text):
        if len(metrics(tmp_path / "run")) >= 3:
            judge.fault = lambda handler: handler.reply(503, b"")
        answered.append(text)
        return disbelieves_unicorns(text)

    monkeypatch.setenv("CAPCRITIC_JUDGE_KEY", "sk-secret")
    answered = []
    judge.opinion = fail_from_the_fourth_step
    with pytest.raises(RewardError, match="status 503"):
        run("run", judge.url)
    assert record(tmp_path / "run")["results"] is None

    judge.fault = None
    judge.opinion = lambda text: answered.append(text) or disbelieves_unicorns(text)
    run("run", judge.url, "fact_check.concurrency=2")
    with JudgeServer(disbelieves_unicorns) as moved:
        run("uninterrupted", moved.url)
        run("run", moved.url)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "uninterrupted")
    assert len(answered) == len(moved.requests)
    assert not any(b"sk-secret" in content for content in contents(tmp_path).values())


def test_a_stored_url_is_never_contacted(judge, scenes, finished_run, tmp_path):
    first = tmp_path / "first"
    flags = [f"--from={finished_run}", *SHORT_RUN, "--reward=fact_check"]
    train(scenes, first, *flags, f"fact_check.url={judge.url}", "fact_check.key_variable=HOME", recipe=None)
    judge.headers_seen.clear()

    with pytest.raises(SettingError, match=r"The run in --out .* not contacted\. Add --set fact_check\.url=URL"):
        train(scenes, first, *flags, recipe=None)
    with pytest.raises(SettingError, match=r"The --from model .* not contacted"):
        train(scenes, tmp_path / "second", f"--from={first / 'models' / 'rl'}", recipe=None)
    assert judge.headers_seen == []

    train(scenes, tmp_path / "second", f"--from={first / 'models' / 'rl'}", f"fact_check.url={judge.url}", recipe=None)
    assert {headers["Authorization"] for headers in judge.headers_seen} == {"Bearer no-key"}


def test_a_service_scores_and_trains_with_its_operators_judge(judge, folder, records, finished_run, tmp_path):
    settings = settings_of_all_four(judge, folder)
    names = ["fact_check", "rubric", "caption_qa", "chair"]
    call = {"images": [row["image"] for row in records[:2]]}
    call["columns"] = {name: [row[name] for row in records[:2]] for name in ("objects", "questions")}
    captions = ["A red circle. A unicorn.", "A blue square."]
    tables = {name: {"url": judge.url} for name in names[:3]} | {"chair": {"synonyms": folder / "synonyms.txt"}}
    tables["rubric"]["question"] = QUESTION
    expected = capcritic.Scorer(rewards=names, **tables).details(captions, **call)

    with Service(tmp_path / "service", "--rewards", ",".join(names), *as_flags(settings)) as service:
        assert capcritic.Scorer(service.url, rewards=names).details(captions, **call) == expected
        assert judge.url not in httpx.get(f"{service.url}/v1/info").text
        body = {"items": [{"captions": ["a"]}], "rewards": {"rubric": 1}, "rubric": {"url": "http://127.0.0.1:1"}}
        assert httpx.post(f"{service.url}/v1/score", json=body).status_code == 422

        flags = [f"--from={finished_run}", *SHORT_RUN, *(f"--reward={name}" for name in names)]
        train(folder / "captioned.jsonl", tmp_path / "served", *flags, *settings[3:], rewards=service.url, recipe=None)
        train(folder / "captioned.jsonl", tmp_path / "inline", *flags, *settings, recipe=None)
        assert outcome(tmp_path / "served") == outcome(tmp_path / "inline")

        judge.fault = lambda handler: handler.reply(400, {"error": "no"})
        with pytest.raises(RewardError, match="refused a call"):
            capcritic.Scorer(service.url, rewards="fact_check", wait=1).score(
                ["A new claim."], images=call["images"][:1]
            )


def test_the_adapters_need_only_the_columns_that_a_reward_reads(judge, folder, records):
    questions = records[0]["questions"]
    options = {"rewards": "caption_qa", "caption_qa": {"url": judge.url}}
    (expected,) = capcritic.Scorer(**options).score(["a circle"], columns={"questions": [questions]})

    assert TrlReward(None, **options)(["a circle", "2 + 2"], questions=[questions, None]) == [expected, None]
    assert compute_score("shapes", "a circle", None, {"questions": questions}, **options)["score"] == expected

    reward = TrlReward(None, rewards="fact_check", fact_check={"url": judge.url})
    true_score, false_score = reward(["A red circle.", "A red unicorn."], image=[records[0]["image"]] * 2)
    assert false_score < 0 < true_score

    photo = Path(records[0]["image"])
    options = {"rewards": "fact_check", "fact_check": {"url": judge.url}, "images": photo.parent}
    assert compute_score("shapes", "A red circle.", photo.name, **options)["score"] == true_score

    reward = TrlReward(None, rewards="rubric", rubric={"question": "Is {caption} good?", "url": judge.url})
    assert 1 < reward(["A red circle."])[0] < 5


@pytest.mark.system
def test_over_ray_a_slow_judge_is_never_asked_twice_and_its_tokens_are_logged(
    judge, scenes, finished_run, tmp_path, monkeypatch, capsys
):
    from capcritic.common.actors import dispatcher

    hedged = []
    send = dispatcher.Dispatcher._send

    def send_and_record(self, call, *arguments):
        hedged.append(call.method == "score" and bool(call.attempts))
        return send(self, call, *arguments)

    monkeypatch.setattr(dispatcher, "HEDGE_AFTER_FRACTION", 1e-6)
    monkeypatch.setattr(dispatcher.Dispatcher, "_send", send_and_record)
    judge.latency = 0.6
    flags = [f"--from={finished_run}", *SHORT_RUN, "rl.rewards={fact_check=1}", f"fact_check.url={judge.url}"]
    train(scenes, tmp_path / "run", *flags, "--reward-actors=2", "--embedding-replicas=2", rewards="ray", recipe=None)

    assert not any(hedged)
    assert len({json.dumps(request) for request in judge.requests}) == len(judge.requests)
    calls, tokens = re.findall(
        r"The judge of fact_check so far: (\d+) calls with ([\d,]+) prompt", capsys.readouterr().err
    )[-1]
    assert int(calls) > len(judge.requests)
    assert int(tokens.replace(",", "")) == 100 * int(calls)
