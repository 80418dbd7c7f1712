"""The readers keep the columns that rewards ask for, in every format."""

import datetime
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
from pyarrow import feather, parquet

from capcritic.common.errors import DataError, SettingError
from capcritic.common.readers import read_references
from capcritic.common.readers.examples import read_examples
from capcritic.common.readers.options import ReadOptions

RECORDS = [
    {"image": "a.jpg", "caption": "A dog runs on the grass.", "Main Topic": "dogs"},
    {"image": "a.jpg", "caption": "A brown dog is running.", "Main Topic": None},
    {"image": "b.jpg", "caption": "A cat sleeps on a sofa.", "Main Topic": None},
]
COCO = {
    "images": [
        {"id": 1, "file_name": "a.jpg", "width": 640, "camera": {"make": "Canon"}},
        {"id": 2, "file_name": "b.jpg", "width": 480},
    ],
    "annotations": [
        {"id": 10, "image_id": 1, "caption": "A dog runs.", "scene_id": 7, "lang": "en", "tags": ["dog"]},
        {"id": 11, "image_id": 1, "caption": "A dog is running.", "scene_id": 7, "lang": "en"},
        {"id": 12, "image_id": 2, "caption": "A cat sleeps.", "scene_id": 8, "lang": "en"},
    ],
}


def keeping(*names, **options):
    return replace(ReadOptions.from_keywords(**options), kept_columns=names)


def read_column(data, name, **options):
    return [row.columns[name] for row in read_references(data, keeping(name, **options))]


def records_with(*values):
    """Returns a record for each value, each of an image of its own."""
    return [
        {"image": f"{number}.jpg", "caption": "A dog runs on the grass.", "extra": value}
        for number, value in enumerate(values)
    ]


def write_records(records, path):
    frame = pd.DataFrame(records)
    if path.suffix in (".csv", ".tsv"):
        frame.to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
    elif path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(record) for record in records))
    elif path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        feather.write_feather(pyarrow.Table.from_pylist(records), path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "json", "jsonl", "parquet", "arrow"])
def test_a_column_is_kept_from_every_file_format(tmp_path, suffix):
    path = write_records(RECORDS, tmp_path / f"captions.{suffix}")
    expected = [{"main_topic": "dogs"}, {"main_topic": None}]

    assert [row.columns for row in read_references(path, keeping("main_topic"))] == expected
    assert [example.columns for example in read_examples(path, reading=keeping("main_topic"))] == expected


@pytest.mark.parametrize("convert", [list, pd.DataFrame, pyarrow.Table.from_pylist])
def test_a_column_is_kept_from_python_objects(convert):
    assert read_column(convert(RECORDS), "main topic") == ["dogs", None]


def test_lists_of_numbers_are_kept_from_a_dataset_dict():
    datasets = pytest.importorskip("datasets")
    train = datasets.Dataset.from_list(records_with([1, 2], []))
    test = datasets.Dataset.from_list([{"image": "c.jpg", "caption": "A cat sleeps on a sofa."}])

    assert read_column(datasets.DatasetDict(train=train, test=test), "extra") == [[1, 2], [], None]


def test_a_split_that_lacks_the_column_has_none(tmp_path):
    write_records(records_with([0.5, 1.5]), tmp_path / "train.parquet")
    write_records(RECORDS[2:], tmp_path / "test.parquet")

    examples = read_examples(tmp_path, reading=keeping("extra", "extra[1]"))

    assert {example.split: example.columns for example in examples} == {
        "train": {"extra": [0.5, 1.5], "extra[1]": 1.5},
        "test": {"extra": None, "extra[1]": None},
    }


def test_csv_cells_stay_text(tmp_path):
    path = write_records(records_with("007", "NA", " ", "[1, 2]"), tmp_path / "captions.csv")

    assert read_column(path, "extra") == ["007", "NA", None, "[1, 2]"]


def test_nested_records_are_kept_whole_or_by_path():
    records = records_with({"counts": {"dog": 2}, "objects": [{"name": "dog"}]}, {"counts": {"cat": 1}, "objects": []})

    assert read_column(records, "extra") == [record["extra"] for record in records]
    assert read_column(records, "Extra.Counts") == [{"dog": 2}, {"cat": 1}]
    assert read_column(records, "extra.objects") == [[{"name": "dog"}], []]
    assert read_column(records, "extra.objects[].name") == [["dog"], None]


@pytest.mark.parametrize("options", [{}, {"where": "lang=en"}])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("width", [640, 480]),
        ("camera.make", ["Canon", None]),
        ("id", [1, 2]),
        ("scene_id", [7, 8]),
        ("tags", [["dog"], None]),
    ],
)
def test_coco_fields_come_from_the_image_or_the_annotation(name, expected, options):
    assert read_column(COCO, name, **options) == expected


def test_karpathy_fields_come_from_the_image_or_its_sentences():
    sentences = [{"raw": "A dog runs.", "sentid": 1, "scene": "park"}, {"raw": "A dog is running.", "sentid": 2}]
    document = {"images": [{"filename": "a.jpg", "cocoid": 9, "split": "train", "sentences": sentences}]}

    assert read_column(document, "cocoid") == [9]
    assert read_column(document, "scene") == ["park"]
    assert read_column(document, "sentences[].sentid") == [[1, 2]]
    with pytest.raises(DataError, match="two values"):
        read_column(document, "sentid")


def test_a_json_sidecar_gives_columns_and_no_captions(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "a.txt").write_text("A dog runs on the grass.")
    (tmp_path / "a.json").write_text(json.dumps({"url": "x", "reference": "Some other sentence is here."}))

    (row,) = read_references(tmp_path, keeping("url", "reference"))

    assert row.captions == ["A dog runs on the grass."]
    assert row.columns == {"url": "x", "reference": "Some other sentence is here."}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(3), 3),
        (np.float64(0.5), 0.5),
        (np.bool_(False), False),
        (np.array([[1.0, np.nan]]), [[1.0, None]]),
        ((1, ("a", "")), [1, ["a", ""]]),
        (float("nan"), None),
        (pd.NaT, None),
        (pd.NA, None),
        (datetime.date(2024, 5, 6), "2024-05-06"),
        (pd.Timestamp("2024-05-06 07:08"), "2024-05-06T07:08:00"),
        (np.datetime64("2024-05-06T07:08", "ns"), "2024-05-06T07:08:00"),
        (Path("masks/a.png"), "masks/a.png"),
    ],
)
def test_values_become_plain_json(value, expected):
    (kept,) = read_column(records_with(value), "extra")

    assert repr(kept) == repr(expected)


@pytest.mark.parametrize("convert", [list, pd.DataFrame, pyarrow.Table.from_pylist])
def test_bytes_are_an_error(convert):
    with pytest.raises(DataError, match="the column 'extra', but it holds bytes"):
        read_column(convert(records_with(b"\x00")), "extra")


def test_records_of_one_image_must_agree(tmp_path):
    path = write_records([*RECORDS, RECORDS[0] | {"Main Topic": "pets"}], tmp_path / "captions.jsonl")

    with pytest.raises(DataError, match=r"'main_topic'.*'a\.jpg'.*'dogs' at .*line 1, and 'pets' at .*line 4"):
        read_column(path, "main_topic")


def test_a_missing_column_lists_the_columns_that_there_are(tmp_path):
    path = write_records(records_with([1, 2]), tmp_path / "captions.parquet")
    message = r"A reward asks for the column 'topic'.*'image', 'caption', 'extra'"

    with pytest.raises(DataError, match=message):
        read_references(path, keeping("topic"))
    with pytest.raises(DataError, match=message):
        read_examples(path, reading=keeping("topic"))
    with pytest.raises(DataError, match=r"'scene_id'.*'width'"):
        read_references(COCO, keeping("topic"))


def test_keeping_columns_changes_nothing_else(tmp_path):
    path = write_records(records_with([{"reference": "A cat sleeps on a sofa."}]), tmp_path / "captions.json")
    reading = keeping("caption", "extra[0].reference")

    (without_columns,) = read_examples(path)
    (with_columns,) = read_examples(path, reading=reading)

    assert without_columns.columns == {}
    assert with_columns == without_columns
    assert hash(with_columns) == hash(without_columns)
    assert pickle.loads(pickle.dumps(with_columns)).columns == with_columns.columns


def test_kept_columns_is_not_a_users_option():
    with pytest.raises(SettingError):
        ReadOptions.from_keywords(kept_columns=("topic",))
