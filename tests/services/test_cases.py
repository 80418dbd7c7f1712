"""Files and calls as people really have them, each against the same captions in clean files."""

import json
import shlex
from pathlib import Path

import pytest
from runs import ROOT, invoke

import capcritic
from capcritic.adapters import SwiftReward, TrlReward, compute_score
from capcritic.common.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")

CASES = ROOT / "tests" / "cases"
COMMANDS = {path.parent.name: shlex.split(path.read_text()) for path in sorted(CASES.glob("*/cmd"))}
CLEAN = ("evaluate", "clean-predictions.json", "clean.json")
# What the error must show, and the options that then settle it.
AMBIGUOUS = {
    "several-model-columns": (
        "'small_caption', such as 'A heron.*'large_caption', such as 'A photo.*--prediction-column",
        ["--prediction-column", "small_caption"],
    ),
    "bar-joined-references": (
        r"several references in one text.*--reference-separator '\|'",
        ["--reference-separator=|"],
    ),
    "notebook-reference-captions": (r"'reference_captions'.*--reference-separator", ["--reference-separator= | "]),
    "caparena-captions-dict": (
        "'captions.human', such as 'A white.*'captions.gpt', such as 'A white.*--reference-column",
        ["--reference-column=captions.human"],
    ),
    "language-rows": (
        "differ in 'lang'.*'de', such as 'Eine.*'en', such as 'A white.*--where lang=",
        ["--where=lang=de"],
    ),
    "systems-in-rows-predictions": (
        "differ in 'model'.*'demo-vl:4b'.*'other-vl:2b'.*--where model=demo-vl:4b.*--system-column model",
        ["--where=model=demo-vl:4b"],
    ),
}
NOTED = {
    "ids-as-captions": "look like ids, numbers or labels",
    "verbose-predictions": "Length alone keeps CIDEr near 0",
}
OTHERWISE = {*AMBIGUOUS, *NOTED, "chinese", "word-list-references"}


@pytest.fixture
def run(monkeypatch, capsys):
    def in_case(case, *arguments):
        monkeypatch.chdir(CASES / case)
        invoke(*arguments, "--json")
        return json.loads(capsys.readouterr().out)

    return in_case


def numbers(result):
    return result["scores"], result["signature"].replace("|split:test", "")


@pytest.mark.parametrize("case", [name for name in COMMANDS if COMMANDS[name][0] != "python" and name not in OTHERWISE])
def test_a_case_scores_as_its_clean_files(run, case):
    clean = run(case, *CLEAN)
    assert numbers(run(case, *COMMANDS[case][1:])) == numbers(clean)
    assert 0 < clean["scores"]["CIDEr"] < 6


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_case_shows_the_option_that_settles_it(run, case):
    message, options = AMBIGUOUS[case]
    with pytest.raises(DataError, match=f"(?s){message}"):
        run(case, *COMMANDS[case][1:])
    assert numbers(run(case, *COMMANDS[case][1:], *options)) == numbers(run(case, *CLEAN))


@pytest.mark.parametrize("case", NOTED)
def test_a_low_score_comes_with_its_cause(run, case):
    result = run(case, *COMMANDS[case][1:])
    assert result["scores"]["CIDEr"] < 0.1 and any(NOTED[case] in warning for warning in result["warnings"])
    assert not any(NOTED[case] in warning for warning in run(case, *CLEAN)["warnings"])


def test_references_that_are_lists_of_words_are_refused(run):
    with pytest.raises(DataError, match="lists of single words"):
        run("word-list-references", *COMMANDS["word-list-references"][1:])


def test_chinese_takes_the_unicode_tokenizer(run):
    result = run("chinese", *CLEAN)
    assert result == run("chinese", *CLEAN, "--tokenizer", "unicode")
    assert result["scores"]["CIDEr"] > 1 and "|tok:unicode|" in result["signature"]


def test_two_data_frames(run):
    pandas, clean = pytest.importorskip("pandas"), run("dataframes", *CLEAN)
    result = capcritic.evaluate(pandas.read_csv("predictions.csv"), pandas.read_csv("references.csv"))
    assert (result.scores, result.signature) == numbers(clean)


def batch_and_truth(case):
    """And the clean predictions and references, by id."""
    return [json.loads(Path(CASES, case, name).read_bytes()) for name in ("batch.json", *CLEAN[1:])]


def test_reasoning_is_not_scored():
    batch, _, references = batch_and_truth("reward-think-tags")
    bare = [text.split("<answer>")[1].removesuffix("</answer>") for text in batch["completions"]]
    rewards = TrlReward(references)(**batch)
    assert rewards == TrlReward(references)(bare, image_id=batch["image_id"]) and max(rewards) > 1


@pytest.mark.parametrize(
    ("case", "column", "count"),
    [("reward-list-as-text", "solution", 3), ("reward-message-as-reference", "assistant", 1)],
)
def test_a_trainers_column_of_references(case, column, count):
    batch, predictions, references = batch_and_truth(case)
    reward = TrlReward(references, references_column=column, rewards={"cider": 1, "rouge_l": 1})
    assert reward(**batch) == reward([predictions["101"]], **{column: [references["101"][:count]]})
    assert reward(**batch)[0] > 1


def test_a_row_of_another_task_gets_none():
    batch, predictions, references = batch_and_truth("reward-mixed-tasks")
    assert TrlReward(references)(**batch) == [*TrlReward(references)([predictions["101"]], image_id=[101]), None]


def test_easyr1s_batch_and_single_calls():
    batch, predictions, _ = batch_and_truth("reward-easyr1")
    source = CASES / "reward-easyr1" / "clean.json"
    expected = compute_score("", predictions["101"], "101", source=source)["score"]
    assert [each["overall"] for each in compute_score(batch, source=source)] == [expected] and expected > 1
    assert compute_score(batch[0], source=source)["overall"] == expected


def test_trailing_junk_costs():
    batch, _, references = batch_and_truth("reward-trailing-junk")
    clean, junk = TrlReward(references)(**batch)
    assert junk < clean / 2


def test_a_boxed_answer_gets_the_bare_captions_reward():
    batch, _, _ = batch_and_truth("reward-boxed")
    results = compute_score(batch, source=CASES / "reward-boxed" / "clean.json")
    assert [result["overall"] for result in results] == pytest.approx([2.163, 3.332, 3.728, 1.856], abs=1e-3)


def test_ms_swifts_photos_serve_as_ids():
    batch, _, references = batch_and_truth("reward-swift-images")
    as_in_coco = [{"image_id": n, "file_name": name, "captions": references[name]} for n, name in enumerate(references)]
    for reward in (TrlReward(references, image_column="images"), SwiftReward(references), SwiftReward(as_in_coco)):
        assert reward(**batch) == pytest.approx([2.163, 3.332, 3.728, 1.856], abs=1e-3)


@pytest.mark.parametrize("left_out", ["is_truncated", "finish_reason"])
def test_what_ms_swift_cut_off_has_no_end_token(left_out):
    batch, _, references = batch_and_truth("reward-swift-truncated")
    del batch[left_out]
    assert TrlReward(references, eos_token_id=2)(**batch) == pytest.approx([3.043, 4.226, 3.941, 2.539], abs=1e-3)


def test_evaluate_and_compare_show_what_was_scored(monkeypatch, capsys):
    monkeypatch.chdir(CASES / "qwen-decoded-prompt")
    invoke("evaluate", "predictions.jsonl", "clean.json")
    assert (
        "As scored, for image 'ferry.jpg':\n"
        "  prediction  'A white ferry leaves the harbour.'\n"
        "  reference   'A white ferry leaves a small harbour.'\n"
    ) in capsys.readouterr().err

    monkeypatch.chdir(CASES / "systems-in-rows-predictions")
    invoke("compare", "captions.csv", "clean.json", "--system-column=model")
    printed = capsys.readouterr()
    assert "system 1    'An owl sits on a fence post.'\n  system 2    'A photo taken outside.'" in printed.err
    assert "A: demo-vl:4b\nB: other-vl:2b" in printed.out and "CIDEr     360.81" in printed.out
