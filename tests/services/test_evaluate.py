import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from oracle import java_tokens, needs_java, pycocoevalcap_scores
from runs import invoke
from vlm_text import vlm_captions

import capcritic
from capcritic.common.errors import DataError, SettingError
from capcritic.common.readers import read_references

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")

REFERENCES = {
    1: ["A dog runs on the grass.", "The dog's running."],
    2: ["A cat sits on a mat.", "A sleepy cat."],
    42: ["Two birds fly over the sea.", "Birds in flight."],
}
PREDICTIONS = {1: "A dog runs.", 2: "A cat on the grass", 42: "Two birds fly over it!"}
COCO = {
    "images": [{"id": key, "file_name": f"COCO_val2014_{key:012d}.jpg"} for key in REFERENCES],
    "annotations": [{"image_id": key, "caption": text} for key, texts in REFERENCES.items() for text in texts],
}


@pytest.fixture
def saved(tmp_path):
    def save(value, name=None):
        path = tmp_path / (name or f"file-{len(list(tmp_path.iterdir()))}.json")
        path.write_text(value if isinstance(value, str) else json.dumps(value))
        return path

    return save


@pytest.fixture
def run_json(capsys):
    def run(*arguments):
        invoke(*arguments, "--json")
        return json.loads(capsys.readouterr().out)

    return run


def assert_agrees_from_raw_text(captions, references, tolerance):
    tokens = iter(java_tokens([*captions, *(text for texts in references for text in texts)]))
    tokenized = [next(tokens) for _ in captions]
    expected = pycocoevalcap_scores([[next(tokens) for _ in texts] for texts in references], tokenized)
    ours = capcritic.evaluate(captions, references, extract=False)
    assert list(ours.scores) == list(expected)
    for key, (corpus, images) in expected.items():
        assert ours.scores[key] == pytest.approx(corpus, abs=tolerance)
        assert [each[key] for each in ours.per_image.values()] == pytest.approx(list(images), abs=tolerance)


@needs_java
def test_equals_pycocoevalcap_on_text_as_models_write_it():
    texts = [text for text in vlm_captions(700, seed=1) if len(text) > 30]
    assert any("2 1/2" in text for text in texts[:150])  # One token to ROUGE-L, and two to the others.
    assert_agrees_from_raw_text(texts[:150], list(zip(texts[150:300], texts[300:450], strict=True)), 1e-12)


@needs_java
def test_equals_pycocoevalcap_on_coco(coco):
    images = [row.captions for row in read_references(coco)[:1000]]
    assert_agrees_from_raw_text([texts[0] for texts in images], [texts[1:] for texts in images], 1e-12)


@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        (list(PREDICTIONS.values()), list(REFERENCES.values())),
        ({str(key): [text] for key, text in reversed(PREDICTIONS.items())}, REFERENCES),
        ([{"image_id": np.int64(key), "caption": text} for key, text in PREDICTIONS.items()], COCO),
        ({key: [{"caption": text}] for key, text in PREDICTIONS.items()}, COCO["annotations"]),
        ({f"val/coco_val2014_{key:012d}.JPG": text for key, text in PREDICTIONS.items()}, COCO),
        ({f"{key:012d}.jpg": text for key, text in PREDICTIONS.items()}, REFERENCES),
    ],
)
def test_every_shape_and_spelling_of_ids_gives_the_same(predictions, references):
    result, expected = capcritic.evaluate(predictions, references), capcritic.evaluate(PREDICTIONS, REFERENCES)
    assert (result.scores, result.signature) == (expected.scores, expected.signature)
    assert min(result.scores.values()) > 0


def test_the_command_prints_what_the_function_returns(saved, run_json, capsys):
    files, expected = (saved(PREDICTIONS), saved(COCO)), capcritic.evaluate(PREDICTIONS, REFERENCES)
    printed = run_json("evaluate", *files)
    assert (printed["scores"], printed["signature"]) == (expected.scores, expected.signature)
    assert list(printed["scores"]) == ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr"]
    for names in (["CIDEr-D,bleu4"], ["Bleu_4", "cider"], ["cider", "--metrics", "BLEU-4"]):
        assert list(run_json("evaluate", *files, "--metrics", *names)["scores"]) == ["Bleu_4", "CIDEr"]
    invoke("evaluate", *files)
    assert f"CIDEr    {expected.scores['CIDEr']:.4f}\n{expected.signature}\n" in capsys.readouterr().out


def test_the_signature_tells_settings_and_references_apart():
    calls = [{}, {"tokenizer": "unicode"}, {"idf": REFERENCES}, {"references": REFERENCES | {2: ["A cow."]}}]
    assert len({capcritic.evaluate(PREDICTIONS, **{"references": REFERENCES} | call).signature for call in calls}) == 4


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ('{"1": "a", "2": "b", "1": "c"}', REFERENCES, r"1 id\(s\) have more than one prediction.*'1'"),
        ([{"id": 42, "caption": "a"}, {"id": "42", "caption": "b"}], REFERENCES, "more than one prediction.*42"),
        (PREDICTIONS | {7: "a", 8: "b"}, REFERENCES, "2 of 5 ids are not in .*'7', '8'.*--skip-unknown"),
        ({1: []}, REFERENCES, "empty list for a prediction: '1'"),
        (REFERENCES, PREDICTIONS, "swapped"),
        (PREDICTIONS, REFERENCES | {2: ["...", " "]}, "no reference with a word in it: '2'"),
        (PREDICTIONS, COCO | {"annotations": COCO["annotations"][:4]}, "no reference with a word in it: 42"),
    ],
)
def test_ids_that_do_not_fit_are_named(saved, predictions, references, message):
    with pytest.raises(DataError, match=message):
        invoke("evaluate", saved(predictions), saved(references))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "cidr"}, "Did you mean 'cider'"),
        ({"tokenizer": "ptbb"}, "Did you mean 'ptb'"),
        ({"split": "test"}, "has no test split"),
        ({"idf": {1: "a"}}, "too few for document frequencies"),
        ({"references": list(REFERENCES.values())}, "plain list of captions has no ids"),
        ({"predictions": ["a"], "references": ["a", "b"]}, "1 predictions and 2 lists"),
        ({"predictions": {1: None}}, "id 1: .*not None"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(capcritic.CapcriticError, match=message):
        capcritic.evaluate(**{"predictions": PREDICTIONS, "references": REFERENCES} | options)


def test_part_of_the_references_is_scored_as_that_part_alone():
    part = {key: PREDICTIONS[key] for key in (1, 2)}
    with pytest.warns(capcritic.CapcriticWarning, match=r"covers 2 of the 3 .*Missing \(1\): 42"):
        result = capcritic.evaluate(part | {7: "a"}, REFERENCES, skip_unknown=True)
    assert result.scores == capcritic.evaluate(part, {key: REFERENCES[key] for key in part}).scores
    assert "1 of 3 ids are not in references: 7" in result.warnings[0]


def test_a_split_is_scored_alone():
    records = [
        {"id": key, "captions": texts, "split": "val" if key < 9 else "test"} for key, texts in REFERENCES.items()
    ]
    result = capcritic.evaluate(PREDICTIONS, records, split="Validation")
    assert list(result.per_image) == [1, 2]
    assert "split:val|images:2" in result.signature
    assert "1 predictions are outside the val split" in result.warnings[0]
    assert "They are the test split" in capcritic.evaluate({42: "a"}, records).warnings[0]


def test_one_image_needs_another_corpuss_frequencies():
    alone = capcritic.evaluate({1: PREDICTIONS[1]}, {1: REFERENCES[1]})
    assert "CIDEr" not in alone.scores and "--idf" in alone.warnings[0] and alone.scores["ROUGE_L"] > 0
    with pytest.raises(DataError, match=r"CIDEr cannot be computed for one image.*--idf"):
        capcritic.evaluate({1: PREDICTIONS[1]}, {1: REFERENCES[1]}, metrics="cider")
    borrowed = capcritic.evaluate({1: PREDICTIONS[1]}, {1: REFERENCES[1]}, idf=COCO)
    assert borrowed.scores["CIDEr"] == capcritic.evaluate(PREDICTIONS, REFERENCES).per_image[1]["CIDEr"] > 1


@pytest.mark.parametrize("tokenizer", ["ptb", "unicode", "whitespace", "simple"])
def test_one_caption_never_affects_another(tokenizer):
    options = {"metrics": "bleu rouge cider chrf", "tokenizer": tokenizer}
    clean = capcritic.evaluate(PREDICTIONS, REFERENCES, **options).per_image
    for line_break in "\n\r\x0b\x0c\u2028\u2029":
        broken = {key: [text.replace(" ", line_break) for text in texts] for key, texts in REFERENCES.items()}
        predictions = PREDICTIONS | {1: PREDICTIONS[1].replace(" ", line_break)}
        assert capcritic.evaluate(predictions, broken, **options).per_image == clean
    empty = capcritic.evaluate(PREDICTIONS | {1: ""}, REFERENCES, **options)
    assert empty.per_image == clean | {1: dict.fromkeys(clean[1], 0)}
    assert "1 prediction(s) have no word, and score as saying nothing: 1." in empty.warnings


def test_a_tokenizer_that_was_asked_for_is_kept_with_a_warning():
    captions = ["一只狗在草地上跑", "两个孩子在海边玩"], [["一只小狗在草地上奔跑"], ["两个小孩在海边玩耍"]]
    assert "--tokenizer unicode" in capcritic.evaluate(*captions, tokenizer="ptb").warnings[0]
    assert capcritic.evaluate(*captions).scores["CIDEr"] > 1


@pytest.mark.parametrize("tokenizer", ["ptb", "unicode", "simple", "whitespace"])
def test_an_accent_matches_whether_it_is_stored_with_its_letter_or_apart(tokenizer):
    joined, apart = "un caf\xe9 tr\xe8s chaud", "un cafe\u0301 tre\u0300s chaud"
    for caption, reference in ((joined, apart), (apart, joined)):
        result = capcritic.evaluate([caption], [[reference]], metrics="rouge_l,chrf", tokenizer=tokenizer)
        assert (result.scores, result.warnings) == ({"ROUGE_L": 1, "chrF": 1}, [])
        scorer = capcritic.Scorer(None, ["rouge_l", "chrf"], tokenizer=tokenizer)
        assert scorer.score([caption], references=[[reference]]) == [2]


def test_captions_stay_text_in_a_spreadsheet(saved, tmp_path):
    guarded = ['=HYPERLINK("x")', "+1+1", "-2", "@SUM(A1)", "1/2", "007", "TRUE", "May 5", "1e5"]
    captions = dict(enumerate([*guarded, '2 dogs, a "cat"\nand a café', "Maybe 5 dogs"])) | {"=1+1": "a"}
    files = saved(captions), saved(dict.fromkeys(captions, "a dog"))
    for name in ("scores.csv", "scores.json"):
        invoke("evaluate", *files, "--per-image", tmp_path / name)
    with (tmp_path / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["caption"] for row in rows] == [f"'{text}" if text in guarded else text for text in captions.values()]
    assert [row["image_id"] for row in rows[-2:]] == ["10", "'=1+1"]
    records = json.loads((tmp_path / "scores.json").read_text())
    assert [row["caption"] for row in records] == list(captions.values())
    assert [float(row["Bleu_1"]) for row in rows] == [row["Bleu_1"] for row in records]
    with pytest.raises(SettingError, match="would overwrite an input"):
        invoke("evaluate", *files, "--per-image", files[0])


def test_compare_takes_two_columns_of_one_table(saved, run_json):
    rows = [{"id": key, "old": "a dog", "new": text, "truth": REFERENCES[key]} for key, text in PREDICTIONS.items()]
    table = saved(rows)
    result = run_json("compare", table, table, table, "--prediction-column=old", "--prediction-column=new")
    apart = run_json("compare", saved(dict.fromkeys(PREDICTIONS, "a dog")), saved(PREDICTIONS), saved(REFERENCES))
    assert result["scores"] == apart["scores"] and result["scores"]["CIDEr"]["difference"] > 1


def test_compare_finds_a_real_difference_and_no_other(saved, run_json):
    texts = [f"{text} end" for text in vlm_captions(200)]
    references = saved(dict(enumerate(texts)))
    good = saved({n: text[: len(text) * 3 // 4] for n, text in enumerate(texts)})
    bad = saved({n: text[: len(text) // 2] for n, text in reversed(list(enumerate(texts)))})
    result = run_json("compare", bad, good, references, "--metrics", "bleu,cider,chrf")
    alone = run_json("evaluate", good, references, "--metrics", "bleu,cider,chrf")["scores"]
    for key, each in result["scores"].items():
        assert 0 < each["interval"][0] < each["difference"] == each["b"] - each["a"] < each["interval"][1]
        assert (each["b"], each["p_value"]) == (alone[key], 2 / 1001)
    assert result == run_json("compare", bad, good, references, "--metrics", "bleu,cider,chrf")
    same = run_json("compare", good, good, references)["scores"]["CIDEr"]
    assert (same["interval"], same["p_value"]) == ([0, 0], 1)

    # For a mean, the interval is close to the normal one of the paired differences.
    a, b = ([each["CIDEr"] for each in capcritic.evaluate(path, references).per_image.values()] for path in (bad, good))
    low, high = result["scores"]["CIDEr"]["interval"]
    assert high - low == pytest.approx(2 * 1.96 * np.std(np.subtract(b, a)) / len(a) ** 0.5, rel=0.1)


def test_the_table_of_two_systems_shows_scores_times_100_and_says_so(saved, run_json, capsys):
    files = [saved(dict.fromkeys(PREDICTIONS, "a dog")), saved(PREDICTIONS), saved(REFERENCES)]
    cider = run_json("compare", *files)["scores"]["CIDEr"]
    low, high = cider["interval"]

    invoke("compare", *files)
    words = " ".join(capsys.readouterr().out.split())
    scores = f"{100 * cider['a']:.2f} {100 * cider['b']:.2f} {100 * cider['difference']:+.2f}"
    assert f"CIDEr {scores} {100 * low:+.2f} to {100 * high:+.2f} {cider['p_value']:.3f}" in words
    assert words.count("Scores times 100, on 3 images.") == 1


def test_the_page_of_an_evaluation_scales_each_images_score_once(saved, tmp_path):
    invoke("evaluate", saved(PREDICTIONS), saved(REFERENCES), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    best = max(scores["CIDEr"] for scores in capcritic.evaluate(PREDICTIONS, REFERENCES).per_image.values())
    assert f">{100 * best:.1f}</small>" in page
    assert page.count("times 100") == 1


def test_compare_scores_only_the_images_that_both_have(saved, run_json):
    result = run_json("compare", saved(PREDICTIONS), saved({1: "a dog", 2: "a cat"}), saved(REFERENCES))
    assert result["images"] == 2
    assert "1 image(s) are only in A, and are left out: '42'." in result["warnings"]


def test_it_needs_no_extra_and_no_java(saved, tmp_path):
    extras = [
        "torch",
        "ray",
        "transformers",
        "PIL",
        "pycocoevalcap",
        "py3langid",
        "h5py",
        "scipy",
        "filelock",
        "psutil",
    ]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({extras})); from capcritic.services.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "evaluate", saved(PREDICTIONS), saved(COCO), "--json", "--metrics"]
    options = {"capture_output": True, "text": True, "env": os.environ | {"PATH": str(tmp_path)}}
    printed = json.loads(subprocess.run([*command, "bleu,rouge,cider"], check=True, **options).stdout)
    assert printed["scores"] == capcritic.evaluate(PREDICTIONS, REFERENCES).scores
    assert subprocess.run([*command, "meteor"], **options).stderr.count('"pycocoevalcap==1.2"') == 1
