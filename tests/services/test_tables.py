"""`compare` with several systems, its formats, and the page of `--html`."""

import csv
import io
import json
import random
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt
from runs import ROOT, invoke
from tiny_text import sentences

from capcritic.common.errors import SettingError, StorageError
from capcritic.common.readers.examples import read_examples
from capcritic.reward_server.evaluation.standings import holm_correction

NAMES = ["=SUM(A1) | *x* _y_", r"[1] \input{/x} 100% & $#^~", "<script>alert(1)</script>\n`z`", "www.a.b http://c.d"]
NAMED = [f"--name={name}" for name in NAMES]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A poor system, its copy, and two that are ever better. Then the references."""
    folder, rng = tmp_path_factory.mktemp("systems"), random.Random(0)
    truth, noise = ([f"a {text}" for text in sentences(rng, 120)] for _ in range(2))
    systems = {"poor": noise, "copy": noise, "fair": truth[:30] + noise[30:], "good": truth[:90] + noise[90:]}
    for name, texts in (systems | {"references": truth}).items():
        (folder / f"{name}.json").write_text(json.dumps(dict(enumerate(texts))))
    return [folder / f"{name}.json" for name in (*systems, "references")]


@pytest.fixture
def printed(capsys):
    return lambda *arguments: (invoke(*arguments), capsys.readouterr().out)[1]


def test_holms_correction():
    assert holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02]) and holm_correction(
        [0.7, 0.6]
    ) == [1, 1]


def test_each_system_has_its_own_scores_and_is_tested_against_the_first(files, printed):
    systems = json.loads(printed("compare", *files, "--json", "--metrics", "cider", "bleu_4"))["systems"]
    cells = {name: row["CIDEr"] for name, row in systems.items()}
    assert [name for name, cell in cells.items() if cell["is_best"]] == ["good"]
    two = json.loads(printed("compare", files[0], files[2], files[4], "--json"))["scores"]["CIDEr"]
    assert cells["fair"]["against_first"] == two and cells["fair"]["score"] == two["b"]
    assert [cell["corrected_p"] for cell in cells.values()] == [None, 1, *[pytest.approx(3 * two["p_value"])] * 2]
    assert f"**{100 * cells['good']['score']:.1f}**† |" in printed("compare", *files)


def test_many_systems_get_enough_resamples_for_a_result_to_be_significant(files, printed, tmp_path):
    poor, _, _, good, references = files
    copies = [shutil.copy(poor, tmp_path / f"copy{number}.json") for number in range(28)]
    systems = json.loads(printed("compare", poor, good, *copies, references, "--json", "--metrics=cider"))["systems"]
    assert len(systems) == 30 and systems["good"]["CIDEr"]["corrected_p"] < 0.05


def test_two_systems_go_by_their_names(files, printed):
    shown = printed("compare", files[0], files[3], files[4], "--name=before", "--name=after")
    assert shown.startswith("A: before\nB: after\n") and "after is better" in shown
    as_json = printed("compare", files[0], files[3], files[4], "--name=before", "--name=after", "--json")
    assert json.loads(as_json)["names"] == {"a": "before", "b": "after"}


def test_names_stay_text_in_markdown_csv_and_json(files, printed):
    page = MarkdownIt().enable("table").render(printed("compare", *files, *NAMED, "--format=Markdown"))
    expected = [MarkdownIt().utils.escapeHtml(" ".join(name.split())) for name in NAMES]
    assert re.findall("<tr>\n<td>(.*)</td>", page) == expected
    rows = [*csv.DictReader(io.StringIO(printed("compare", *files, *NAMED, "--format=csv")))]
    assert [row["system"] for row in rows] == [f"'{NAMES[0]}", *NAMES[1:]] and rows[1]["CIDEr p"] == "1.0"
    assert [*json.loads(printed("compare", *files, *NAMED, "--format=json"))["systems"]] == NAMES


def compiled(table, folder):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex and pdftotext")
    (folder / "t.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=folder, check=True, stdin=subprocess.DEVNULL)
    return subprocess.run(["pdftotext", "-layout", "t.pdf", "-"], cwd=folder, capture_output=True, text=True).stdout


def test_latex_compiles_with_any_names(files, printed, tmp_path):
    text = compiled(printed("compare", *files, *NAMED, "--format=latex", "--metrics=cider"), tmp_path)
    assert "input{/x} 100% & $#" in text and "<script>alert(1)" in text


def test_the_published_row_of_the_meshed_memory_transformer(printed):
    folder = ROOT.parent / "shared" / "data" / "systems"
    if not folder.exists():
        pytest.skip("needs the systems' outputs")
    paths = [folder / f"{name}.json" for name in ("m2-transformer", "blip2", "llava-brief", "references")]
    table = printed("compare", *paths, "--format=latex", "--metrics=bleu_4,rouge_l,cider", "--resamples=100")
    assert r"m2-transformer & 39.1 & 58.6 & 131.2 \\" in table


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--format=latx"], "Did you mean 'latex'"),
        (["--name=one"], "once for each of the 4"),
        (["--json", "--format=csv"], "Give one of them"),
        (["--html=page.txt"], "ends in .html"),
        (["--resamples=100"], "Take more"),
    ],
)
def test_wrong_options_are_named(files, more, message):
    with pytest.raises(SettingError, match=message):
        invoke("compare", *files, *more)


def test_the_page_has_the_table_the_captions_and_the_names_as_text(files, tmp_path):
    for _ in range(2):  # It replaces its own page, and no other.
        invoke("compare", *files, *NAMED, "--html", page := tmp_path / "page.html")
    text = page.read_text()
    assert "<script" not in text and "&lt;script&gt;" in text and text.count("<article>") == 12
    assert all(title in text for title in ("Best", "Worst", "between the systems", "Distinct words", "% of images"))
    page.write_text("mine")
    with pytest.raises(StorageError):
        invoke("compare", *files, "--html", page)


def test_one_systems_page_has_photos_and_marks_what_the_critic_doubts(scenes, tmp_path):
    predictions = {each.image_id: "a <b> dog sits on a cat" for each in read_examples(scenes)}
    (tmp_path / "mine.json").write_text(json.dumps(predictions))
    options = ["--metrics=cider,soft_match", f"--images={scenes.parent}"]
    invoke("evaluate", tmp_path / "mine.json", scenes, *options, "--extract=none", "--html", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert text.count("data:image/jpeg") == 12 and "between the metrics" in text
    assert "Every prediction in mine.json" in text and str(tmp_path) not in text
    assert {*re.findall("<bdi>(a .*?)</bdi>", re.sub("</?mark>", "", text))} == {"a &lt;b&gt; dog sits on a cat"}
    assert re.search("<bdi>[^\n]*<mark>(dog|sits|cat)</mark>", text)
