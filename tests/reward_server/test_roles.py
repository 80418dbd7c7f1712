"""Which column is which, and which prediction goes with which references."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import ROOT

import capcritic
from capcritic.common.errors import DataError

pandas = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")

CLEAN = ROOT / "tests" / "cases" / "dataframes"
GUESSES, TRUTHS = (
    list(json.loads((CLEAN / name).read_bytes()).values()) for name in ("clean-predictions.json", "clean.json")
)
FIRSTS, OTHERS = ([texts[at] for texts in TRUTHS] for at in (0, 1))
IDS = [101, 102, 103, 104]
FILES = [f"{name}.jpg" for name in ("heron", "bikes", "bread", "tram")]


def records(**columns):
    return pandas.DataFrame(columns).to_dict("records")


def scores(*arguments, **options):
    return capcritic.evaluate(*arguments, **options).scores


@pytest.mark.parametrize(
    ("guess", "truth"),
    [
        ("output", "caption"),
        ("response", "caption"),
        ("caption_predicted", "caption"),
        ("caption", "reference"),
        ("caption", "ground_truth"),
        ("Generated Caption", "Original Caption"),
        ("blip2", "gt"),
        ("prediction", "answer"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_one_table_holds_both_sides(guess, truth, order):
    table = records(
        image=FILES, prompt=["Describe the photo in a line."] * 4, **dict([(guess, GUESSES), (truth, FIRSTS)][::order])
    )
    result = capcritic.evaluate(table, table)
    assert result.scores == scores(GUESSES, FIRSTS)
    assert f"({guess!r}, by 'image') against" in result.read
    assert result.read.endswith(f"({truth!r}, by 'image'): 4 images, 1 reference each.")


def test_columns_whose_names_say_nothing_must_be_named():
    table = records(image=FILES, mine=GUESSES, theirs=FIRSTS)
    with pytest.raises(DataError, match=r"(?s)'mine', such as 'A heron.*'theirs', such as 'A grey.*prediction_column="):
        scores(table, table)
    assert scores(table, table, prediction_column="Mine") == scores(GUESSES, FIRSTS)
    assert scores(table, table, reference_column="mine") == scores(FIRSTS, GUESSES)
    with pytest.raises(DataError, match=r"no column 'mien'.*Did you mean 'mine'"):
        scores(table, table, prediction_column="mien")


@pytest.mark.parametrize("options", [{}, {"prediction_column": "caption", "reference_column": "caption"}])
def test_a_column_is_never_both_sides(options):
    table = records(image=FILES, caption=FIRSTS)
    with pytest.raises(DataError, match="both the predictions and the references"):
        scores(table, table, **options)


def test_the_truth_as_predictions_is_pointed_out():
    assert any("equals one of its references" in note for note in capcritic.evaluate(FIRSTS, TRUTHS).warnings)
    with pytest.raises(DataError, match=r"(?s)'caption' seems to be the truth.*'blip'"):
        scores(records(image_id=IDS, caption=FIRSTS, blip=GUESSES), dict(zip(IDS, TRUTHS, strict=True)))


@given(st.permutations(range(4)), st.permutations(range(4)))
def test_ids_pair_the_sides_and_row_numbers_never_do(ours, theirs):
    guesses = pandas.DataFrame({"image": FILES, "caption": GUESSES}).iloc[ours]
    truths = pandas.DataFrame({"image": FILES, "captions": TRUTHS}).iloc[theirs]
    expected = pytest.approx(scores(GUESSES, TRUTHS))
    assert scores(guesses, truths) == expected
    assert scores(guesses.assign(id=range(4)), truths.assign(id=range(4))) == expected
    assert scores(guesses.set_index("image")["caption"], truths.set_index("image")["captions"]) == expected


def test_of_several_id_columns_the_one_that_matches_wins():
    truths = records(id=[7, 9, 11, 15], cocoid=IDS, file_name=FILES, captions=TRUTHS)
    for ids in ([7, 9, 11, 15], IDS, FILES):
        assert scores(dict(zip(ids, GUESSES, strict=True)), truths) == scores(GUESSES, TRUTHS)


def test_pairings_that_contradict_each_other_are_an_error():
    guesses = records(image_id=IDS[::-1], image=FILES, caption=GUESSES)
    truths = records(image_id=IDS, image=FILES, captions=TRUTHS)
    with pytest.raises(DataError, match=r"(?s)contradict each other.*--id-column"):
        scores(guesses, truths)
    assert scores(guesses, truths, id_column="image") == scores(GUESSES, TRUTHS)
    assert scores(guesses, truths, id_column="image_id") == pytest.approx(scores(GUESSES[::-1], TRUTHS))


def test_blank_references_and_identical_repeats_are_counted():
    truths = {image: [None, *texts, " ", float("nan"), "NULL"] for image, texts in zip(IDS, TRUTHS, strict=True)}
    result = capcritic.evaluate(records(image_id=IDS + IDS[:2], caption=GUESSES + GUESSES[:2]), truths)
    assert result.scores == scores(GUESSES, TRUTHS)
    assert "16 blank or null reference(s)" in result.warnings[0] and "2 identical repeat(s)" in result.warnings[1]


@pytest.mark.parametrize("separator", [" | ", "\n", "; ", " <sep> "])
def test_joined_references_are_never_scored_as_one(separator):
    joined = dict(zip(IDS, map(separator.join, TRUTHS), strict=True))
    guesses = dict(zip(IDS, GUESSES, strict=True))
    with pytest.raises(DataError, match="several references in one text"):
        scores(guesses, joined)
    assert scores(guesses, joined, reference_separator=separator.strip(" ")) == scores(GUESSES, TRUTHS)
    assert scores(guesses, joined, reference_separator="none")["CIDEr"] < 0.1


def test_a_conversation_gives_the_assistants_turn():
    def chat(text):
        asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": FIRSTS[0]}]}
        return [asked, {"role": "assistant", "content": [{"type": "text", "text": text}]}]

    sides = (records(image=FILES, messages=[*map(chat, texts)]) for texts in (GUESSES, FIRSTS))
    assert scores(*sides) == scores(GUESSES, FIRSTS)


def test_files_of_lines_go_in_step(tmp_path):
    def saved(name, lines):
        (tmp_path / name).write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
        return tmp_path / name

    references = [saved("ref0.txt", FIRSTS), saved("ref1.txt", OTHERS)]
    truths = [texts[:2] for texts in TRUTHS]
    for guesses in (GUESSES, ["", *GUESSES[1:]], [*GUESSES[:3], ""]):
        assert scores(saved("hyp.txt", guesses), references) == scores(guesses, truths)
    with pytest.raises(DataError, match=r"hyp\.txt has 3, .*ref0\.txt has 4"):
        scores(saved("hyp.txt", GUESSES[:3]), references)


def test_reasoning_is_cut_counted_and_can_be_kept():
    wrapped = [f"<think>{truth}</think>{guess}" for guess, truth in zip(GUESSES, FIRSTS, strict=True)]
    result = capcritic.evaluate(wrapped, TRUTHS)
    assert result.scores == scores(GUESSES, TRUTHS) and "cut from 4 prediction(s)" in result.warnings[0]
    kept = capcritic.evaluate(wrapped, TRUTHS, extract=False)
    assert kept.scores != result.scores and "|extract:none|" in kept.signature
    assert scores([f"Caption: {text}" for text in GUESSES], TRUTHS, extract="Caption: (.*)") == result.scores


@pytest.mark.parametrize(
    "wrapper", ["b'{}'", '```json\n{{"caption": "{}"}}\n```', "Caption: {}", "USER: Hi ASSISTANT: {}"]
)
def test_a_wrapper_is_not_scored(wrapper):
    assert scores([*map(wrapper.format, GUESSES)], TRUTHS) == scores(GUESSES, TRUTHS)


@pytest.mark.parametrize(("name", "low", "high"), [("llava-brief", 0.5, 1.5), ("llava-long", 0, 0.01)])
def test_a_real_chat_models_results(coco, name, low, high):
    result = capcritic.evaluate(coco.parents[1] / "systems" / f"{name}.json", coco, skip_unknown=True)
    assert low < result.scores["CIDEr"] < high
    assert any("Length alone" in note for note in result.warnings) == (name == "llava-long")
