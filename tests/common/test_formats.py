"""The same three images in every format, and each format as people and their programs save it."""

import csv
import io
import json

import pytest

from capcritic.common.errors import DataError
from capcritic.common.readers import read_references, read_table
from capcritic.common.readers.examples import read_examples
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS
from capcritic.common.readers.source import CaptionSource

CAPTIONS = {
    "a.jpg": ["A dog, running; fast.", 'A sign says "Stop".'],
    "b.jpg": ["Ein Café | 1,000 chairs", "A\u2028cat"],
    "c.jpg": ["A cow", "A calf"],
}
ROWS = [(name, number, text) for name, texts in CAPTIONS.items() for number, text in enumerate(texts)]


def table(header, rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows] if header else rows)
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


PAIRS = [(name, text) for name, _, text in ROWS]
COCO = {
    "info": {},
    "images": [{"id": number, "file_name": name} for number, name in enumerate(CAPTIONS)],
    "annotations": [{"id": 9, "image_id": [*CAPTIONS].index(name), "caption": text} for name, text in PAIRS],
}
KARPATHY = {
    "images": [
        {
            "filename": name,
            "imgid": n,
            "split": "train",
            "sentences": [{"tokens": ["x"], "raw": each} for each in texts],
        }
        for n, (name, texts) in enumerate(CAPTIONS.items())
    ]
}
DOCUMENTS = {
    "captions_val2017.json": json.dumps(COCO),
    "dataset_flickr8k.json": json.dumps(KARPATHY, indent=1),
    "results.json": json.dumps([{"image_id": name, "caption": text} for name, text in PAIRS], indent=1),
    "mapping.json": json.dumps(CAPTIONS, indent=1),
    "data.jsonl": lines({"image": name, "captions": texts} for name, texts in CAPTIONS.items()),
    "metadata.jsonl": lines({"file_name": name, "text": text} for name, text in PAIRS),
}
TABLES = {
    "captions.txt": table(["image", "caption"], PAIRS),
    "semicolons.csv": table(["Image", "Caption"], PAIRS, ";"),
    "tabs.tsv": table(["CAPTION", "File Name"], [pair[::-1] for pair in PAIRS], "\t"),
    "pandas.csv": table(["", "image", "captions"], [(n, *pair) for n, pair in enumerate(CAPTIONS.items())]),
    "wide.csv": table(["image", "caption_1", "caption_2", "caption_3"], [(n, *t, "") for n, t in CAPTIONS.items()]),
    "metadata.csv": table(["file_name", "label_text"], PAIRS),
    "typed.csv": "image, caption\n" + "".join(f"{name}, {text}\n" for name, text in PAIRS),
    "results.csv": "image_name| comment_number| comment\n" + "".join("{}| {}| {}\n".format(*row) for row in ROWS),
    "headless.tsv": "".join(f"{name}\t{text}\n" for name, text in PAIRS),
    "results_20130124.token": "".join("{}#{}\t{}\n".format(*row) for row in ROWS),
    "resaved.token.csv": table(None, [(f"{name}#{number}", text) for name, number, text in ROWS]),
}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "empty lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
}
TABLE_SAVINGS = {
    "titles": lambda text: ("sep=;\nMy captions, version 2\n,,\n" + text).encode(),
    "empty rows": lambda text: text.replace("\n", "\n;;\n,,\n\t\n").encode(),
}


def saved(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def predictions_in(path):
    return CaptionSource.from_table(
        read_table(path, "", "predictions", DEFAULT_READ_OPTIONS), "predictions", DEFAULT_READ_OPTIONS
    ).captions


def by_name(path):
    return {row.image or row.image_id: row.captions for row in read_references(path)}


@pytest.mark.parametrize("name", DOCUMENTS | TABLES)
def test_every_format_however_it_was_saved(tmp_path, name):
    for how, save in (SAVINGS | (TABLE_SAVINGS if name in TABLES else {})).items():
        assert by_name(saved(tmp_path, name, save((DOCUMENTS | TABLES)[name]))) == CAPTIONS, how


@pytest.mark.parametrize("name", DOCUMENTS | TABLES)
def test_training_finds_the_photos_of_every_format(tmp_path, name):
    photos = [saved(tmp_path, f"Images/{photo.upper()}", "") for photo in CAPTIONS]
    path = saved(tmp_path, name, (DOCUMENTS | TABLES)[name])
    assert [each.path for each in read_examples(path)] == photos
    (tmp_path / "Images").rename(tmp_path / "elsewhere")
    assert all(each.path.is_file() for each in read_examples(path, images=tmp_path / "elsewhere"))


@pytest.mark.parametrize(
    "name", ["metadata.jsonl", "metadata.csv", "captions.txt", "results.csv", "dataset_flickr8k.json"]
)
def test_a_folder_stands_for_its_caption_file(tmp_path, name):
    saved(tmp_path, name, (DOCUMENTS | TABLES)[name])
    assert by_name(tmp_path) == CAPTIONS


def test_hugging_face_split_folders(tmp_path):
    for folder in ("train", "Validation"):
        saved(tmp_path, f"{folder}/metadata.jsonl", DOCUMENTS["metadata.jsonl"])
        saved(tmp_path, f"{folder}/a.jpg", "")
    examples = [each for each in read_examples(tmp_path) if each.path.exists()]
    assert [(each.image_id, each.split) for each in examples] == [("train/a.jpg", "train"), ("Validation/a.jpg", "val")]


def test_a_text_file_beside_each_image(tmp_path):
    for name, texts in CAPTIONS.items():
        saved(tmp_path, name, "")
        saved(tmp_path, name.replace(".jpg", ".TXT"), SAVINGS["windows"]("\n\n".join(texts)))
    saved(tmp_path, "README.txt", "Not a caption")
    assert by_name(tmp_path) == CAPTIONS
    assert predictions_in(tmp_path) == [["\n".join(texts)] for texts in CAPTIONS.values()]


def test_karpathys_conventions_on_a_coco_shaped_file(tmp_path):
    images = [
        {"filepath": "val2014", "filename": f"COCO_val2014_{n:012d}.jpg", "imgid": n - 1, "cocoid": n, "split": split}
        | {"sentids": [0], "sentences": [{"tokens": ["a", "dog"], "raw": "A dog's.", "imgid": n - 1, "sentid": 0}]}
        for n, split in enumerate(["train", "restval", "val", "test"], start=1)
    ]
    path = saved(tmp_path, "dataset_coco.json", json.dumps({"images": images, "dataset": "coco"}))
    photos = [saved(tmp_path, f"coco/val2014/{image['filename']}", "") for image in images]
    examples = read_examples(path, images=tmp_path / "coco")
    assert [(each.image_id, each.split) for each in examples] == [(1, "train"), (2, "train"), (3, "val"), (4, "test")]
    assert [each.path for each in examples] == photos
    assert {each.captions for each in examples} == {("A dog's.",)}


def test_cocos_own_layout(tmp_path):
    for split in ("train", "val"):
        saved(tmp_path, f"annotations/captions_{split}2017.json", json.dumps(COCO))
        saved(tmp_path, f"{split}2017/a.jpg", "")
    found = [(each.split, each.path) for each in read_examples(tmp_path) if each.path.exists()]
    assert found == [(split, tmp_path / f"{split}2017" / "a.jpg") for split in ("train", "val")]
    assert read_examples(tmp_path / "annotations" / "captions_val2017.json")[0].path == found[1][1]
    saved(tmp_path, "annotations/captions_val2014.json", "")
    with pytest.raises(DataError, match="Name the one file"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image_name| comment_number| comment\na.jpg| 4   A dog runs .\n", {"a.jpg": ["A dog runs ."]}),
        ('image_name| comment_number| comment,,\n"a.jpg| 0| A dog , wet"\n', {"a.jpg": ["A dog , wet"]}),
        (
            'image,caption\na.jpg,"Stop" on a sign\nb.jpg,a 5" nail\n',
            {"a.jpg": ['"Stop" on a sign'], "b.jpg": ['a 5" nail']},
        ),
        ('image,caption\na.jpg,"one\r\n\rtwo"\nb.jpg, "x, y"\n', {"a.jpg": ["one\n\ntwo"], "b.jpg": ["x, y"]}),
        ("A dog runs\ta.jpg\t\nA cat sits\tb.jpg\t\n", {"a.jpg": ["A dog runs"], "b.jpg": ["A cat sits"]}),
        ("image_id,caption\n42.0,A dog\nimage_id,caption\n42,A pup\n007,\n", {42: ["A dog", "A pup"], "007": []}),
    ],
)
def test_oddities_of_tables(tmp_path, text, expected):
    assert by_name(saved(tmp_path, "table.csv", text)) == expected


def test_in_a_file_with_both_each_side_takes_its_own_column(tmp_path):
    path = saved(tmp_path, "both.csv", "image,caption,prediction\na.jpg,truth,guess\n")
    assert (read_references(path)[0].captions, predictions_in(path)[0]) == (["truth"], ["guess"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'image,caption\na.jpg,"A dog\nb.jpg,A 5"\n', "line 2: a quotation mark opens"),
        ("t.csv", "image,caption\na.jpg,A dog,remark\n", r"line 2: 3 cell\(s\), but the table has 2"),
        ("t.csv", "image,caption\na.jpg,A dog\nruns, fast\n", "line 3: expected an image's file name"),
        ("t.csv", "image,caption\na.jpg,A dog\rruns\n", "line 3: 1 cell"),
        ("t.csv", "picture,one,two\na.jpg,A dog runs by,A cat sits down\n", "several columns that could hold"),
        ("t.csv", "image_name| comment_number\na.jpg| 0\n", "no column that is known to hold references"),
        ("t.csv", "image,score\na.jpg,0.5\n", "no column that is known to hold references"),
        ("t.csv", "image,caption,splt\na.jpg,A dog,val\n", "Did you mean 'split'"),
        ("t.csv", "image,caption\na.jpg,A dog\nb.jpg,Café\n".encode("cp1252"), "line 3: not UTF-8"),
        ("t.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("df.p", b"\x80\x04", "a pickle"),
        ("t.json", '[{"image_id": 1, "caption": "a"},\n]', "not valid JSON .*line 2"),
        ("t.json", '[{"image_id": 1, "caption": "a dog"}, {"image_id": 2}]', r"\[1\]: 'caption'"),
        ("t.json", '[{"image_id": true, "caption": "a"}]', "text or a whole number, not True"),
        ("t.json", '{"images": [], "annotations": [{"image_id": 1, "bbox": []}]}', "(?s)no column .*'bbox'"),
        ("t.json", '{"images": [{"filename": "a.jpg", "sentences": [{"tokens": ["a"]}]}]}', "'caption' or 'raw'"),
        ("t.json", '{"1": ' + "[" * 300 + "]" * 300 + "}", "nested deeper than the limit"),
        ("t.json", json.dumps({"1": ["a dog"] * 1001}), "more than the limit of 1,000 captions"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message) as raised:
        read_references(saved(tmp_path, name, content))
    assert name in str(raised.value)


def test_short_captions_are_read_from_columns_that_are_only_numbered():
    records = [
        {"image": "a.jpg", "0": "brown dog", "1": "small dog"},
        {"image": "b.jpg", "0": "black cat", "1": "old cat"},
    ]

    rows = read_references(records)

    assert [row.captions for row in rows] == [["brown dog", "small dog"], ["black cat", "old cat"]]
