"""Which field is the caption and which rows count, in the files that models, APIs and labelling tools write."""

import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import ROOT, invoke

import capcritic
from capcritic.common.errors import DataError, SettingError
from capcritic.common.readers import read_references
from capcritic.common.readers.options import ReadOptions

pandas = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")

CLEAN = ROOT / "tests" / "cases" / "reward-boxed"
GUESSES = json.loads((CLEAN / "clean-predictions.json").read_text())
TRUTHS = json.loads((CLEAN / "clean.json").read_text())
VAGUE = "A photo taken outside."


def scores(predictions=GUESSES, references=TRUTHS, **options):
    return capcritic.evaluate(predictions, references, **options).scores


def rows(make_record):
    return [make_record(image, text) for image, text in GUESSES.items()]


def suggested(error, flag):
    """The value that a message gives for an option, as a shell would pass it on."""
    return shlex.split(re.search(rf"--{flag} (.+?) \(\w+= in Python\)", str(error.value))[1])[0]


@pytest.mark.parametrize(
    "beside",
    [
        {"generation_model": "demo-vl-3b"},
        {"output_model": "Demo VL 3B Instruct"},
        {"generated_by": "Demo VL 3B Instruct"},
        {"result": "ok"},
        {"response": {"model": "demo-vl-3b", "status": "done"}},
    ],
)
def test_one_repeated_short_value_is_no_caption(beside):
    assert scores(rows(lambda image, text: {"image": image, **beside, "text": text})) == scores()


def test_a_column_of_model_names_is_no_reference_and_alone_is_an_error():
    names = ["human", "gpt", "cog", "human"]
    references = [
        {"image": image, "ref_model": name, "text": texts}
        for (image, texts), name in zip(TRUTHS.items(), names, strict=True)
    ]
    assert scores(references=references) == scores()
    with pytest.raises(DataError, match="no column that is known to hold predictions"):
        scores(rows(lambda image, _: {"image": image, "generation_model": "demo-vl-3b"}))


def test_a_model_that_has_collapsed_is_still_scored_and_never_swapped_for_another():
    assert scores(rows(lambda image, _: {"image": image, "caption": "a"})) == scores(dict.fromkeys(GUESSES, "a"))
    with pytest.raises(DataError, match=r"(?s)'prediction', such as 'a man'.*'blip', such as 'A white"):
        scores(rows(lambda image, text: {"image": image, "prediction": "a man", "blip": text}))


def chat_completion(text):
    return {"model": "demo", "choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}


def gemini_response(text):
    parts = [{"text": "A cat, maybe?", "thought": True}, {"text": text[:9]}, {"text": text[9:]}]
    return {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]}


def openai_response(text):
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    return {"model": "demo", "output": [{"type": "reasoning", "summary": []}, message]}


def vertex_request(image):
    return {"contents": [{"parts": [{"text": "Caption this photo."}, {"fileData": {"fileUri": f"gs://b/{image}"}}]}]}


EXPORTS = {
    "chat": lambda image, text: {"id": f"r{image}1", "custom_id": image, "response": {"body": chat_completion(text)}},
    "responses": lambda image, text: {"custom_id": image, "response": {"body": openai_response(text)}, "error": None},
    "one call": lambda image, text: {"image": image, **chat_completion(text)},
    "in a cell": lambda image, text: {"image": image, "raw_response": json.dumps(chat_completion(text))},
    "printed": lambda image, text: {"image": image, "response": str(chat_completion(text))},
    "gemini": lambda image, text: {"key": image, "response": gemini_response(text)},
    "vertex": lambda image, text: {"request": vertex_request(image), "status": "", "response": gemini_response(text)},
    "anthropic": lambda image, text: {
        "custom_id": image,
        "result": {"type": "succeeded", "message": {"role": "assistant", "content": [{"type": "text", "text": text}]}},
    },
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_apis_output_needs_no_option(export):
    records = rows(EXPORTS[export])
    assert scores(records) == scores()
    as_references = {row.label: row.captions for row in read_references(records)}
    assert as_references == {image: [text] for image, text in GUESSES.items()}


def test_a_failed_request_is_an_error_whose_advice_works():
    records = rows(EXPORTS["chat"])
    records[1]["response"] = {"status_code": 429, "body": {"error": {"message": "Too many requests were sent."}}}
    with pytest.raises(DataError, match=r"predictions\[1\].*not None") as error:
        scores(records)
    rest = {image: text for image, text in GUESSES.items() if image != records[1]["custom_id"]}
    assert scores(records, where=suggested(error, "where")) == scores(rest)


def label_studio_task(image, texts, notes=False):
    def annotation(text, **fields):
        result = [{"from_name": "caption", "type": "textarea", "value": {"text": [text]}}]
        result += [{"from_name": "notes", "type": "textarea", "value": {"text": ["It is blurred."]}}] * notes
        return {"result": [*result, {"from_name": "ok", "type": "choices", "value": {"choices": ["yes"]}}], **fields}

    return {
        "id": 70 + len(image) + len(texts[0]),
        "annotations": [*map(annotation, texts), annotation("Skipped this one.", was_cancelled=True)],
        "predictions": [annotation(GUESSES[image])],
        "file_upload": f"8f3a2b1c-{image}",
        "data": {"captioning": f"/data/upload/1/8f3a2b1c-{image}"},
    }


def test_label_studios_json_needs_no_option_unless_it_has_two_fields_of_text():
    tasks = [label_studio_task(*pair) for pair in TRUTHS.items()]
    assert scores(references=tasks) == scores(tasks, tasks) == scores()
    with_notes = [label_studio_task(*pair, notes=True) for pair in TRUTHS.items()]
    with pytest.raises(DataError, match=r"(?s)several fields of text.*'caption'.*'notes'") as error:
        scores(references=with_notes)
    assert scores(references=with_notes, reference_column=str(error.value).split('"')[1]) == scores()


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        (lambda text: [{"say": VAGUE}, {"say": text}], "out[1].say"),
        (lambda text: [{"by": "a", "say": text}, {"by": "b", "say": VAGUE}], "out[?by=='a'].say"),
        (lambda text: json.dumps({"long": VAGUE, "short": text}), "out.short"),
        (lambda text: {"my-model": [f"```json\n{json.dumps({'en': text})}\n```"]}, 'out."my-model"[0].en'),
    ],
)
def test_a_path_goes_through_lists_and_json_in_a_cell(cell, path):
    records = rows(lambda image, text: {"about": [{"file": image}], "out": cell(text), "truth": TRUTHS[image]})
    options = {"prediction_column": path, "id_column": "about[0].file"}
    assert scores(records, **options) == scores(records, records, **options) == scores()


@pytest.mark.parametrize(
    "cell",
    [
        lambda text: json.dumps({"short_caption": text, "long_caption": VAGUE}),
        lambda text: [{"words": text, "score": 1}],
    ],
)
def test_a_record_that_hides_its_caption_is_an_error_with_a_path_that_works(cell):
    records = rows(lambda image, text: {"image": image, "output": cell(text)})
    with pytest.raises(DataError, match="These paths lead to text") as error:
        scores(records)
    assert scores(records, prediction_column=suggested(error, "prediction-column")) == scores()


@pytest.mark.parametrize(
    "path", ["out[9].say", "out[0", "out[0].length(@, @)", "out" + "[0]" * 200, "out.say" + "(" * 400]
)
def test_a_wrong_path_is_one_clear_error(path):
    with pytest.raises(DataError, match=r"has no column|The path|the path"):
        scores(rows(lambda image, text: {"image": image, "out": [{"say": text}]}), prediction_column=path)


@pytest.mark.parametrize(
    "wrappers",
    [
        ["Describe this image in one line. {}"],
        ["A one-line alt text (it's for $HOME)\n{}"],
        ["Bildbeschreibung: {}"],
        ["Describe the photo.\n{}", "What is shown here?\n{}"],
        ["Write a caption. {}", "What is shown here? {}"],
        ["The boat is the subject.\n\nCaption: {}", "I see animals. Caption: {}"],
        ['The caption for this image could be "{}"'],
        ["caption='{}' tags=['x']"],
        ["{}\n\n(Word count: 9)", "{}\n\n(Word count: 12)"],
        ["caption: {}\nconfidence: high", "caption: {}\nconfidence: low"],
        ["Here is a caption:\n{}\n\nWant a funnier one?"],
    ],
)
def test_text_of_no_known_kind_around_a_caption_is_an_error_with_a_pattern_that_works(wrappers):
    echoed = {image: wrappers[row % len(wrappers)].format(text) for row, (image, text) in enumerate(GUESSES.items())}
    with pytest.raises(DataError, match="would be scored too") as error:
        scores(echoed)
    assert scores(echoed, extract=suggested(error, "extract")) == scores()
    assert scores(echoed, extract="tags") == scores(echoed, extract=False) != scores()


@pytest.mark.parametrize("layout", ["The image shows {}", "**Subject:** {}\n**Mood:** calm", "It is a photo. {}"])
def test_captions_that_only_start_alike_are_scored_whole(layout):
    predictions = {image: layout.format(text) for image, text in GUESSES.items()}
    assert scores(predictions) == scores(predictions, extract=False)


def mixed_references(column, wanted, other):
    return [
        {"image": image, column: label, "caption": text}
        for image, texts in TRUTHS.items()
        for label, text in [(other, f"Ein Foto von {image}."), *((wanted, text) for text in texts)]
    ]


@pytest.mark.parametrize(
    ("column", "wanted", "other"), [("Language", "en", "de"), ("model_name", "human", "m2"), ("kind", "long", "short")]
)
def test_rows_of_several_languages_or_systems_are_never_merged(column, wanted, other):
    references = mixed_references(column, wanted, other)
    for read in (lambda: scores(references=references), lambda: capcritic.Scorer(references)):
        with pytest.raises(DataError, match=f"(?s)differ in '{column}'.*'{other}', such as.*'{wanted}', such as"):
            read()
    for where in (f"{column.lower()}={wanted.upper()}", [f"{column} != {other}"], {column: wanted}):
        assert scores(references=references, where=where) == scores()
    merged = [{"image": row["image"], "caption": row["caption"]} for row in references]
    for where in (f"{column}=*", {column: [wanted, other]}):
        assert scores(references=references, where=where) == scores(references=merged)


@pytest.mark.parametrize(("column", "wanted", "other"), [("annotator", "human", "gpt-4o"), ("is_machine", False, True)])
def test_a_models_captions_among_peoples_are_never_merged(column, wanted, other):
    references = mixed_references(column, wanted, other)
    with pytest.raises(DataError, match=f"differ in '{column}'"):
        scores(references=references)
    assert scores(references=references, where={column: wanted}) == scores()


@pytest.mark.parametrize(
    ("record", "column"),
    [
        (lambda pairs: {"captions": [{"lang": lang, "text": text} for lang, text in pairs]}, "captions.lang"),
        (lambda pairs: {"captions": [{"model": lang, "text": text} for lang, text in pairs]}, "captions[].model"),
        (lambda pairs: {"captions": [text for _, text in pairs], "langs": [lang for lang, _ in pairs]}, "langs"),
    ],
)
def test_languages_or_systems_within_one_row_are_never_merged(record, column):
    references = [
        {"image": image, **record([("de", "Ein Foto von etwas."), *(("en", text) for text in texts)])}
        for image, texts in TRUTHS.items()
    ]
    with pytest.raises(DataError, match="differ in"):
        scores(references=references)
    assert scores(references=references, where=f"{column}=en") == scores()


def test_a_numbered_column_of_model_names_is_no_further_reference():
    names = ["org/blip2-2.7b", "gpt-4o"] * 2
    references = [
        {"image": image, "caption": texts[0], "caption_2": name}
        for (image, texts), name in zip(TRUTHS.items(), names, strict=True)
    ]
    assert scores(references=references) == scores(references={image: texts[0] for image, texts in TRUTHS.items()})


@pytest.mark.parametrize("column", ["annotator", "worker_id", "slot"])
def test_the_references_of_several_people_are_merged(column):
    references = [
        {"image": image, column: person, "caption": text}
        for image, texts in TRUTHS.items()
        for person, text in zip(("ann", "bo", "cy"), texts, strict=True)
    ]
    assert scores(references=references) == scores()


def test_a_condition_may_name_its_side_and_a_wrong_one_is_an_error():
    table = mixed_references("model", "human", "other")
    table += rows(lambda image, text: {"image": image, "model": "mine", "caption": text})
    assert scores(table, table, where=["predictions:model=mine", "references:model=human"]) == scores()
    with pytest.raises(DataError, match=r"No row of references has 'model=min'.*'other', 'human', 'mine'"):
        scores(references=table, where="model=min")
    with pytest.raises(DataError, match="no column 'lang', which --where names"):
        scores(references=table, where="lang=en")
    with pytest.raises(SettingError, match="NAME=VALUE"):
        scores(where="en")


def test_compare_takes_its_systems_from_a_column(tmp_path, capsys):
    systems = {"vague": dict.fromkeys(GUESSES, VAGUE), "mine": GUESSES, "best": {k: v[0] for k, v in TRUTHS.items()}}
    table = [
        {"image": image, "system": name, "prediction": text, "references": TRUTHS[image]}
        for name, predictions in systems.items()
        for image, text in predictions.items()
    ]
    result = capcritic.compare(table, table, TRUTHS, system_column="system", where={"system": ["mine", "vague"]})
    assert result.scores == capcritic.compare(GUESSES, systems["vague"], TRUTHS).scores

    pandas.DataFrame(table).to_csv(tmp_path / "all.csv")
    invoke("compare", tmp_path / "all.csv", tmp_path / "all.csv", "--system-column=System", "--format=csv")
    printed = capsys.readouterr().out.splitlines()
    assert [line.split(",")[0].strip('"') for line in printed[1:4]] == list(systems)
    assert f"{scores()['CIDEr']:.4f}"[:5] in printed[2]


@given(st.lists(st.sampled_from(['"a dog', 'a 26" wheel', 'a "big" cat', "a cow", 'a bike of 26"']), min_size=3))
def test_a_tsv_without_quoting_gives_each_row_its_own_caption(tmp_path_factory, captions):
    path = tmp_path_factory.mktemp("tsv") / "references.tsv"
    path.write_text("image_id\tcaption\n" + "".join(f"{row}\t{text}\n" for row, text in enumerate(captions)))
    assert [row.captions for row in read_references(path)] == [[text] for text in captions]


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_quoted_caption_may_still_have_several_lines(tmp_path, separator, order):
    captions = ['A sign says "Go".\nThen, 1,000 people run.', "A dog\tsits.\n\nIt is wet.", "A cat."]
    columns = [("image_id", [1, 2, 3]), ("caption", captions)][::order]
    pandas.DataFrame(dict(columns)).to_csv(tmp_path / "table.csv", sep=separator, index=False)
    assert [row.captions for row in read_references(tmp_path / "table.csv")] == [[text] for text in captions]


def test_two_stray_quotes_in_a_csv_never_swallow_the_rows_between(tmp_path):
    (tmp_path / "table.csv").write_text('image_id,caption\n1,"a dog\n1,a puppy\n2,a bike of 26"\n')
    with pytest.raises(DataError, match="line 2: a quotation mark opens"):
        read_references(tmp_path / "table.csv")


def lines_read(folder, lines, **options):
    (folder / "lines.txt").write_text("\n".join(lines))
    return [row.captions[0] for row in read_references(folder / "lines.txt", ReadOptions.from_keywords(**options))]


@pytest.mark.parametrize(
    "lines",
    [
        ["2 dogs run on grass", "3 cats sleep", "4 men ride bikes"],
        ["2 dogs run", "12 sheep graze", "a cow stands", "2 kids play", "1 bird sings"],
    ],
)
def test_a_number_that_counts_things_is_no_id(tmp_path, lines):
    assert lines_read(tmp_path, lines) == lines


@pytest.mark.parametrize("start", ["{} a ", "{}. ", "{}: ", "00{} ", "10{} ", "img{} "])
def test_ids_before_captions_are_still_ids(tmp_path, start):
    lines = [start.format(number) + "dog runs" for number in (2, 3, 7)]
    assert [text.removeprefix("a ") for text in lines_read(tmp_path, lines)] == ["dog runs"] * 3


@pytest.mark.parametrize("numbers", [(1, 2, 3), (1965, 2004, 1987)])
def test_numbers_that_could_be_either_show_both_readings(tmp_path, numbers):
    lines = [f"{number} red cars on a road" for number in numbers]
    with pytest.raises(DataError, match=r"(?s)the image \d+ with.*--line-ids.*the caption '\d.*--no-line-ids"):
        lines_read(tmp_path, lines)
    assert lines_read(tmp_path, lines, line_ids=False) == lines
    assert lines_read(tmp_path, lines, line_ids=True) == ["red cars on a road"] * 3


def test_a_token_file_of_two_languages_needs_one_chosen(tmp_path):
    lines = [f"{image}#enc#{n} {text}" for image, texts in TRUTHS.items() for n, text in enumerate(texts)]
    (tmp_path / "tokens.txt").write_text("\n".join([*lines, *(f"{image}#zhc#0 一张照片" for image in TRUTHS)]))
    with pytest.raises(DataError, match="differ in 'language'"):
        scores(references=tmp_path / "tokens.txt")
    assert scores(references=tmp_path / "tokens.txt", where="language=enc") == scores()
