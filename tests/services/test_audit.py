"""`capcritic audit`: what it finds in a data set, what it writes, and that it leaves the data alone."""

import csv
import json
import shutil

import pytest
from browser import browser_page
from judge_server import JudgeServer
from runs import contents, invoke

from capcritic.common.errors import CapcriticError
from capcritic.common.readers.examples import read_examples
from capcritic.services.audit.entries import Problem
from capcritic.services.audit.text_checks import TextChecks
from capcritic.services.captioning.results import PhotoCaption
from capcritic.services.captioning.table_file import table_file

SOUND = [f"A {colour} dog runs on the {place}." for colour in ("red", "brown", "black") for place in ("grass", "sand")]
SPOILED = {
    "": "empty",
    "I'm sorry, but I can't help with that.": "refusal",
    "A dog on a mat on a mat on a mat on a mat on a mat.": "looping",
    "A small dog jumps over the": "cut off",
    "Un chien court sur la plage avec une balle.": "other language",
    "<b>A tall dog</b> sits by a tree, and a cat sleeps in a basket.": "unsupported",
    "a red dog runs on the grass.": "duplicate",
}


def sees_no_cat(question):
    return {"Yes": 0.02, "No": 0.98} if " cat " in question else {"Yes": 0.98, "No": 0.02}


@pytest.fixture(scope="module")
def judge():
    with JudgeServer(sees_no_cat) as server:
        yield f"--set=fact_check.url={server.url}"


@pytest.fixture
def data(scenes, tmp_path):
    """A folder with a photo for each of SOUND and SPOILED, and one that is damaged."""
    folder = tmp_path / "data"
    folder.mkdir()
    rows = [("image", "caption", "split")]
    for number, caption in enumerate([*SOUND, *SPOILED, "A lost dog barks."]):
        shutil.copy(scenes.with_name(f"scene-{number:04}.png"), folder / f"{number}.png")
        rows.append((f"{number}.png", caption, "val" if number == 0 else "train"))
    (folder / rows[-1][0]).write_text("no photo")
    with (folder / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def table_of(out):
    with (out / "captions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_problem_is_found_and_the_worst_come_first(data, judge, tmp_path, capsys):
    before = contents(data)
    invoke("audit", data, judge, "--out", tmp_path / "audit", "--keep", tmp_path / "kept" / "captions.jsonl")
    assert contents(data) == before

    rows = table_of(tmp_path / "audit")
    assert [(row["caption"], row["problems"]) for row in rows[:8]] == [
        ("A lost dog barks.", "unreadable photo"),
        *SPOILED.items(),
    ]
    assert sorted(row["caption"] for row in rows[8:] if not row["problems"]) == sorted(SOUND)
    assert rows[6]["weakest_claim"] == "and a cat sleeps in a basket"
    assert (tmp_path / "audit" / rows[0]["image"]).read_text() == "no photo"
    assert "6 of 14 captions" in capsys.readouterr().out

    page = (tmp_path / "audit" / "worst.html").read_text()
    assert "&lt;b&gt;A tall dog&lt;/b&gt; sits by a tree, <mark>and a cat sleeps in a basket</mark>." in page
    assert page.count("data:image/jpeg") == 13
    assert str(tmp_path) not in page

    kept = read_examples(tmp_path / "kept" / "captions.jsonl")
    assert [example.captions for example in kept] == [(caption,) for caption in SOUND]
    assert [example.split for example in kept] == ["val"] + ["train"] * 5
    assert [example.path.resolve() for example in kept] == [data / f"{number}.png" for number in range(6)]


def test_nothing_of_the_users_is_replaced_and_an_audit_can_be_repeated(data, tmp_path):
    for _ in range(2):
        invoke("audit", data, "--reward=none", "--out", tmp_path / "audit")
    assert {row["score"] for row in table_of(tmp_path / "audit")} == {""}

    (tmp_path / "mine.jsonl").write_text("mine")
    before = contents(data)
    for arguments, message in [
        ([data, "--out", data / "audit"], "is inside"),
        ([data, "--keep", data / "kept.jsonl"], "is inside"),
        ([data / "captions.csv", "--out", data], "would replace"),
        ([data / "0.png", "--out", data], "capcritic did not write it"),
        ([data, "--keep", tmp_path / "mine.jsonl"], "exists"),
        ([data, "--keep", tmp_path / "kept.csv"], "ends in .jsonl"),
        ([data, "--reward=critic"], "needs more than the photo"),
    ]:
        with pytest.raises(CapcriticError, match=message):
            invoke("audit", *arguments)
    assert contents(data) == before


@pytest.mark.parametrize("name", ["captions.jsonl", "captions.csv"])
def test_the_mark_of_caption_counts_and_one_good_copy_of_a_duplicate_is_kept(data, tmp_path, name):
    captions = [
        PhotoCaption(str(data / "missing.png"), "A dog runs.", cut_off=False),
        PhotoCaption(str(data / "1.png"), "A dog runs.", cut_off=False),
        PhotoCaption(str(data / "2.png"), "A dog runs.", cut_off=False),
        PhotoCaption(str(data / "3.png"), "A dog sits. It has a red", cut_off=True),
    ]
    with table_file(tmp_path / name, {}, is_scored=False) as table:
        table.write(captions)
    invoke("audit", tmp_path / name, "--reward=none", "--out", tmp_path / "audit")
    assert [(row["image"], row["problems"]) for row in table_of(tmp_path / "audit")] == [
        ("../data/missing.png", "unreadable photo"),
        ("../data/3.png", "cut off"),
        ("../data/2.png", "duplicate"),
        ("../data/1.png", ""),
    ]


def test_a_data_set_in_another_language_is_checked_in_that_language(scenes, tmp_path):
    german = ["Ein Hund läuft über die Wiese.", "Zwei Kinder spielen im Schnee.", "Eine Frau sitzt auf einer Bank."]
    captions = [*german, "A man is standing next to the old bridge."]
    rows = [
        {"image": str(scenes.with_name(f"scene-000{row}.png")), "caption": text} for row, text in enumerate(captions)
    ]
    checks = TextChecks(german * 5 + captions[3:])
    assert [checks.problems_of(caption) for caption in captions] == [[], [], [], [Problem.OTHER_LANGUAGE]]

    (tmp_path / "captions.json").write_text(json.dumps(rows[:3]))
    with pytest.raises(CapcriticError, match=r"another language \('de'\)"):
        invoke("audit", tmp_path / "captions.json", "--out", tmp_path / "audit")


@pytest.mark.parametrize(
    ("caption", "is_cut_off_among_bare", "is_cut_off_among_punctuated"),
    [
        ("A cat sits on the", True, True),
        ("A cat sits on the mat and\u2026", True, True),
        ("A cat sits by a dog", False, True),
        ("A cat sits on the grass", False, False),
        ('A sign says "Stop."', False, False),
        ("A cat sits. It is grey. Its eyes are green and wide", False, True),
    ],
)
def test_a_missing_full_stop_counts_only_where_the_data_has_them(
    caption, is_cut_off_among_bare, is_cut_off_among_punctuated
):
    bare = [text.removesuffix(".") for text in SOUND]
    assert (Problem.CUT_OFF in TextChecks(bare).problems_of(caption)) == is_cut_off_among_bare
    assert (Problem.CUT_OFF in TextChecks(SOUND + bare[:1]).problems_of(caption)) == is_cut_off_among_punctuated


@pytest.mark.parametrize(
    "caption",
    [
        "A man in a blue shirt and a woman in a blue shirt walk.",
        'A boy holds a sign that says "I am sorry".',
        "Sunset at the beach! \U0001f305",
        "I cannot believe how big this dog is!",
        "A plate of cr\u00e8me br\u00fbl\u00e9e with a spoon.",
    ],
)
def test_captions_that_only_resemble_a_problem_pass(caption):
    assert TextChecks(SOUND).problems_of(caption) == []


@pytest.mark.slow
@pytest.mark.parametrize("width", [375, 1200])
def test_the_page_fits_a_browser(data, judge, tmp_path, width):
    invoke("audit", data, judge, "--out", tmp_path / "audit")
    with browser_page(width, 800) as page:
        page.goto((tmp_path / "audit" / "worst.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("article mark").all_inner_texts() == ["and a cat sleeps in a basket"]
