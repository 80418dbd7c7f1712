import json
from collections import Counter
from dataclasses import replace

import pytest

from capcritic.common.dataset import hold_out_missing_splits
from capcritic.common.errors import DataError
from capcritic.common.readers.examples import read_examples

TOKENS = "a.jpg#0\tA dog , running .\na.jpg#1\tA dog .\nb.jpg#0\tA cat .\nc.jpg#0\tA cow .\nd.jpg#0\tA hen .\n"
LINE = '{"image": "photos/a.jpg", "captions": ["A dog.", "A pup."], "split": "val"}\n'


def flickr(folder, change=lambda text: text):
    (folder / "images").mkdir(parents=True)
    files = {"Flickr8k.token.txt": TOKENS}
    files |= {
        f"Flickr_8k.{split}Images.txt": f"{name}.jpg\n" for split, name in [("train", "a"), ("dev", "b"), ("test", "c")]
    }
    for name, text in files.items():
        (folder / name).write_bytes(change(text).encode())
    return folder


def jsonl(folder, text):
    (folder / "data.jsonl").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_examples(folder / "data.jsonl")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "  \n\t\t\n"),
        lambda text: "Flickr8k, my copy\n\nimage\tcaption\n" + text,
        lambda text: text.replace("\t", ";"),
        lambda text: text.replace("\t", ","),
        lambda text: text.replace("\t", "   "),
    ],
)
def test_flickr8k_however_it_was_saved(tmp_path, change):
    examples = read_examples(flickr(tmp_path, change))
    assert [(each.image_id, each.captions, each.split) for each in examples] == [
        ("a.jpg", ("A dog , running .", "A dog ."), "train"),
        ("b.jpg", ("A cat .",), "val"),
        ("c.jpg", ("A cow .",), "test"),
        ("d.jpg", ("A hen .",), None),
    ]
    assert examples[0].path == tmp_path / "images" / "a.jpg"


def test_flickr8k_as_the_official_archives_unpack(tmp_path):
    flickr(tmp_path / "Flickr8k_text")
    (tmp_path / "Flicker8k_Dataset").mkdir()
    (tmp_path / "Flicker8k_Dataset" / "A.JPG").touch()
    assert read_examples(tmp_path)[0].path == tmp_path / "Flicker8k_Dataset" / "A.JPG"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Flickr8k.token.txt", TOKENS + "the rest of a caption\n", "token.txt, line 6: expected"),
        ("Flickr8k.token.txt", TOKENS.replace("cat .", "cat .\tremark"), "line 3: .*no other column"),
        ("Flickr8k.token.txt", "a.jpg A dog\n" + TOKENS, "token.txt, line 1: expected"),
        ("Flickr_8k.testImages.txt", "c.jpg\na.jpg\n", "line 2: a.jpg is in Flickr_8k.trainImages.txt too"),
        ("Flickr_8k.testImages.txt", "c\n", "testImages.txt, line 1: expected 'name.jpg'"),
        ("Flickr_8k.testImages.txt", None, "lacks Flickr_8k.testImages.txt"),
    ],
)
def test_flickr8k_errors(tmp_path, name, text, message):
    path = flickr(tmp_path) / name
    path.write_text(text) if text else path.unlink()
    with pytest.raises(DataError, match=message):
        read_examples(tmp_path)


def test_the_real_flickr8k(flickr8k):
    examples = read_examples(flickr8k)
    assert Counter(each.split for each in examples) == {"train": 6000, "val": 1000, "test": 1000, None: 92}
    assert {len(each.captions) for each in examples} == {5}
    assert [each.image_id for each in examples if not each.path.exists()] == ["2258277193_586949ec62.jpg.1"]


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"[{LINE}]",
        "\ufeff\r\n" + LINE.replace("\n", "\r\n\r\n"),
        LINE.replace('"image"', '"Image"').replace('"captions"', '"CAPTIONS "').replace('"val"', '" Validation"'),
        LINE.replace("photos/", ".\\\\photos\\\\"),
        LINE.replace('s": ["A dog.", "A pup."]', '": "A dog."') + LINE.replace('"A dog.", ', ""),
    ],
)
def test_jsonl_however_it_was_saved(tmp_path, text):
    (example,) = jsonl(tmp_path, text)
    assert (example.image_id, example.captions, example.split) == ("a.jpg", ("A dog.", "A pup."), "val")
    assert example.path == tmp_path / "photos" / "a.jpg"


def test_a_line_separator_inside_a_caption_does_not_end_the_line(tmp_path):
    assert jsonl(tmp_path, LINE.replace("A dog", "A\u2028dog"))[0].captions[0] == "A\u2028dog."


def test_ids_are_given_ones_then_file_names_then_paths(tmp_path):
    rows = [{"image": "x/a.jpg", "id": 7}, {"image": "x/b.jpg"}, {"image": "x/c.jpg"}, {"image": "y/c.jpg"}]
    examples = jsonl(tmp_path, "\n".join(json.dumps(row | {"captions": ["a"]}) for row in rows))
    assert [each.image_id for each in examples] == [7, "b.jpg", "x/c.jpg", "y/c.jpg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no captions"),
        ("My captions\n" + LINE, "line 1: not valid JSON"),
        (LINE + "[1]", "line 2: not a JSON object"),
        (LINE + '{"image": "b.jpg"}', "line 2: 'captions'"),
        (LINE.replace('"A pup."', "7"), "line 1: 'captions'"),
        (LINE.replace('"val"', '"trian"'), "line 1: 'split'.*Did you mean 'train'"),
        (LINE.replace('"split"', '"spilt"'), "line 1: 'spilt'.*Did you mean 'split'"),
        (LINE + LINE.replace("val", "test"), "line 2: photos/a.jpg has another 'split' at .*line 1"),
        (LINE + '{"image": "b.jpg", "captions": ["a"]}', "line 2: no 'split'"),
        ('{"image":"a","caption":"a","id":1}\n{"image":"b","caption":"a","id":"1"}', "line 2: id 1 belongs to another"),
        (LINE.replace("dog", "café").encode("cp1252"), "line 1: not UTF-8"),
        ("[" * 100_000, "nested deeper than the limit"),
        ("x" * 1_000_001, "line 1: longer than the limit"),
        (LINE.replace("dog", "dog " * 6000), "line 1: a caption is longer than the limit"),
        (LINE * 501, "line 501: the image has more than the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_jsonl_errors_name_the_place(tmp_path, text, message):
    with pytest.raises(DataError, match=message) as raised:
        jsonl(tmp_path, text)
    assert "data.jsonl" in str(raised.value)


def test_missing_splits_are_drawn_by_seed_whatever_the_order(scenes):
    examples = read_examples(scenes)
    split = hold_out_missing_splits(examples, seed=0)
    assert Counter(each.split for each in split) == {"train": 48, "val": 6, "test": 6}
    assert hold_out_missing_splits(examples[::-1], seed=0) == split[::-1]
    assert hold_out_missing_splits(examples, seed=1) != split
    assert hold_out_missing_splits(split, seed=1) == split


def test_validation_images_come_out_of_training_and_never_test(scenes):
    examples = [replace(each, split="test" if n < 10 else "train") for n, each in enumerate(read_examples(scenes))]
    split = hold_out_missing_splits(examples, seed=0)
    assert split[:10] == examples[:10]
    assert Counter(each.split for each in split[10:]) == {"train": 45, "val": 5}
