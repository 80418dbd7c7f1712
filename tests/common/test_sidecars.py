"""Captions in files beside their photos, in a folder or in WebDataset shards."""

import io
import json
import random
import tarfile
import textwrap

import pytest

from capcritic.common.errors import DataError
from capcritic.common.readers import read_references
from capcritic.common.readers.examples import read_examples
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.sidecar_lines import lines_are_references

SENTENCES = {
    "mill": [
        "A stone windmill stands on a grassy hill at dusk.",
        "Its four sails are tied down with rope.",
        "In the distance, sheep graze along a hedge.",
    ],
    "cafe": [
        "A waiter carries two coffees across a crowded terrace.",
        "The tables have chequered cloths and small vases.",
        "Behind him, bicycles lean against a railing.",
    ],
    "pier": [
        "An old man fishes from the end of a wooden pier.",
        "A blue bucket sits by his boots.",
        "Gulls circle over the grey water.",
    ],
}
DESCRIPTIONS = {name: [" ".join(sentences)] for name, sentences in SENTENCES.items()}
REFERENCES = {
    "mill": ["A stone windmill stands on a hill.", "An old windmill on a green hill.", "Sheep graze by a windmill."],
    "cafe": ["A waiter carries coffee.", "A waiter brings coffee to a table.", "A busy waiter on a terrace."],
    "pier": ["A man fishes from a pier.", "An old man is fishing.", "A fisherman on a wooden pier."],
}
TAGS = dict.fromkeys(REFERENCES, "no humans, outdoors, sky, scenery")


def folder_of(folder, **kinds):
    """Each keyword is a suffix, with each photo's text."""
    for suffix, texts in kinds.items():
        for name, text in texts.items():
            (folder / f"{name}.jpg").touch()
            (folder / f"{name}.{suffix}").write_text(text)
    return folder


def joined(texts, separator):
    return {name: separator.join(lines) for name, lines in texts.items()}


def as_json(key, texts):
    return {
        name: json.dumps({key: value, "url": "https://example.org/1.jpg", "id": 1}) for name, value in texts.items()
    }


def read(path, **options):
    return {
        row.image.removesuffix(".jpg"): row.captions
        for row in read_references(path, ReadOptions.from_keywords(**options))
    }


@pytest.mark.parametrize(
    "lay_out",
    [
        "\n\n".join,
        "\r\n \r\n".join,
        lambda sentences: textwrap.fill(" ".join(sentences), 40),
        lambda sentences: textwrap.fill(" ".join(sentences), 79),
        lambda sentences: "\n\n".join(textwrap.fill(sentence, 30) for sentence in sentences),
    ],
)
def test_paragraphs_and_wrapped_lines_are_one_caption(tmp_path, lay_out):
    folder = folder_of(tmp_path, txt={name: lay_out(sentences) for name, sentences in SENTENCES.items()})
    assert read(folder) == DESCRIPTIONS


def test_training_keeps_a_captions_paragraphs_and_lists(tmp_path, capsys):
    texts = {name: f"Outdoors.\n\n{first}\n- {second}\n- {third}" for name, (first, second, third) in SENTENCES.items()}
    examples = read_examples(folder_of(tmp_path, txt=texts))
    assert {example.path.stem: example.captions for example in examples} == {
        name: (text,) for name, text in texts.items()
    }
    assert f"A reference of 'cafe.jpg': {texts['cafe']!r}" in capsys.readouterr().err


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_a_whole_caption_on_each_line_is_a_reference(tmp_path, separator):
    assert read(folder_of(tmp_path, txt=joined(REFERENCES, separator))) == REFERENCES


def test_references_that_lack_a_full_stop_or_a_capital_are_not_wrapped_lines(tmp_path):
    references = {name: [first.rstrip("."), second.lower()] for name, (first, second, _) in REFERENCES.items()}
    assert read(folder_of(tmp_path, txt=joined(references, "\n"))) == references


def test_a_line_of_tags_below_a_caption_is_left_out(tmp_path):
    texts = {name: f"{captions[0]}\n{TAGS[name]}" for name, captions in REFERENCES.items()}
    assert read(folder_of(tmp_path, txt=texts)) == {name: captions[:1] for name, captions in REFERENCES.items()}


def test_files_that_fit_neither_show_both_readings(tmp_path):
    folder = folder_of(tmp_path, txt=joined(SENTENCES, "\n"))
    with pytest.raises(DataError, match=r"(?s)on each line.*--reference-separator '\\n'.*in each file.*separator none"):
        read(folder)
    assert read(folder, reference_separator="\\n") == SENTENCES
    assert read(folder, reference_separator="none") == DESCRIPTIONS


def test_real_references_and_real_descriptions_are_told_apart(flickr8k):
    references = [row.captions for row in read_references(flickr8k)]
    lines = (flickr8k.parent / "judgments" / "docci-iiw.jsonl").read_text().splitlines()
    descriptions = [json.loads(line)["iiw"] for line in lines]
    draws = random.Random(0)
    for _ in range(20):
        assert lines_are_references(draws.sample(references, 20)) is True
        some = draws.sample(descriptions, 20)
        assert lines_are_references([text.replace(". ", ".\n\n").splitlines() for text in some]) is False
        assert lines_are_references([textwrap.wrap(text.lower().replace(".", ""), 72) for text in some]) is False


def test_captions_win_over_tags_in_whichever_file_they_are(tmp_path):
    lines = joined(REFERENCES, "\n")
    layouts = [
        {"txt": TAGS, "caption": lines},
        {"txt": lines, "caption": TAGS},
        {"txt": TAGS, "json": as_json("caption", REFERENCES)},
        {"txt": lines, "json": as_json("caption", REFERENCES)},
        {"txt": lines, "json": dict.fromkeys(REFERENCES, "not JSON")},
        {"txt": lines, "caption": lines},
        {"caption": lines},
        {"json": as_json("descriptions", REFERENCES)},
        {"json": {name: json.dumps(texts) for name, texts in REFERENCES.items()}},
        {"txt": {"mill": lines["mill"]}, "caption": {"cafe": lines["cafe"], "pier": lines["pier"]}},
    ]
    for number, kinds in enumerate(layouts):
        (tmp_path / str(number)).mkdir()
        assert read(folder_of(tmp_path / str(number), **kinds)) == REFERENCES, kinds
        assert len(read_examples(tmp_path / str(number))) == 3
    assert read(tmp_path / "0", reference_column="txt") == {name: [tags] for name, tags in TAGS.items()}


def test_tags_alone_are_the_captions(tmp_path):
    folder = folder_of(tmp_path, txt=TAGS, json=as_json("width", dict.fromkeys(TAGS, 8)))
    assert read(folder) == {name: [tags] for name, tags in TAGS.items()}


@pytest.mark.parametrize("other", ["caption", "json"])
def test_two_kinds_of_caption_must_be_chosen_between(tmp_path, other):
    descriptions = joined(DESCRIPTIONS, "")
    second = descriptions if other == "caption" else as_json("caption", descriptions)
    folder = folder_of(tmp_path, txt=joined(REFERENCES, "\n"), **{other: second})
    with pytest.raises(DataError, match=r"(?s)'txt', such as.*'caption', such as.*--reference-column"):
        read(folder)
    assert read(folder, reference_column="caption") == DESCRIPTIONS


def write_shard(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as shard:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    return path


def sample(key, name):
    return {f"{key}.jpg": name.encode(), f"{key}.txt": "\n".join(REFERENCES[name]).encode(), "._0.txt": b"\0\5"}


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_are_read_with_their_splits_and_photos(tmp_path, suffix):
    write_shard(tmp_path / "data" / f"set-train-0000.{suffix}", sample("./mill", "mill"))
    write_shard(tmp_path / "data" / f"set-train-0001.{suffix}", sample("cafe", "cafe"))
    write_shard(tmp_path / "data" / f"set-validation-0000.{suffix}", sample("pier", "pier"))
    assert read(tmp_path / "data") == REFERENCES
    examples = read_examples(tmp_path / "data", cache=tmp_path / "cache")
    assert [(example.path.read_text(), example.split, list(example.captions)) for example in examples] == [
        (name, split, REFERENCES[name]) for name, split in [("mill", "train"), ("cafe", "train"), ("pier", "val")]
    ]


def test_shards_that_each_number_their_samples_are_kept_apart(tmp_path):
    for number, name in enumerate(REFERENCES):
        write_shard(tmp_path / f"{number:05d}.tar", sample("000", name))
    assert read(tmp_path) == {f"{number:05d}/000": texts for number, texts in enumerate(REFERENCES.values())}


@pytest.mark.parametrize("kept_bytes", [100, 1024, 1540, 2048])
def test_a_shard_that_breaks_off_is_an_error(tmp_path, kept_bytes):
    shard = write_shard(tmp_path / "0.tar", sample("0", "mill") | sample("1", "cafe"))
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    with pytest.raises(DataError, match=r"0\.tar is a damaged or unfinished tar file"):
        read(shard)


def test_a_shard_that_unpacks_past_the_limit_is_refused(tmp_path):
    shard = write_shard(tmp_path / "0.tar.gz", {"0.txt": bytes(40 << 20)})
    with pytest.raises(DataError, match="past the limits"):
        read(shard)


def test_a_members_name_never_leads_out_of_the_cache(tmp_path):
    shard = write_shard(tmp_path / "data" / "0.tar", sample("../../out", "mill") | sample("/abs", "cafe"))
    examples = read_examples(shard, cache=tmp_path / "cache")
    assert len(examples) == 2 and all(example.path.resolve().is_relative_to(tmp_path / "cache") for example in examples)
