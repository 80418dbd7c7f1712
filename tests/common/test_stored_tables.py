"""Formats that a library writes, and the objects that it holds them in."""

import gzip
import io
import json
import sys
import zipfile

import pytest

from capcritic.common.errors import CapcriticError, DataError
from capcritic.common.readers import read_references
from capcritic.common.readers.examples import read_examples
from capcritic.common.readers.options import ReadOptions

pandas, datasets, openpyxl = map(pytest.importorskip, ("pandas", "datasets", "openpyxl"))

CAPTIONS = {
    "a.jpg": ["A dog's bowl, full; wet.", 'A sign says "Stop" in red.'],
    "b.jpg": [
        "Ein Café mit 1,000 chairs",
        "A cat sits on a very long red sofa beside a window, looking out at the rain.",
    ],
    "c.jpg": ["A cow eats grass", "A calf stands up"],
}
LISTS = {"image": list(CAPTIONS), "captions": list(CAPTIONS.values())}
LONG = pandas.DataFrame(LISTS).explode("captions", ignore_index=True)


def by_name(given, split=None, **options):
    return {row.label: row.captions for row in read_references(given, ReadOptions.from_keywords(**options), split)}


def data_set():
    return datasets.Dataset.from_dict(LISTS)


WRITERS = {
    "hub.parquet": lambda path: data_set().to_parquet(path),
    "pandas.parquet": lambda path: LONG.sample(frac=1, random_state=3).sort_index().to_parquet(path),
    "indexed.parquet": lambda path: LONG.set_index("image").to_parquet(path),
    "table.feather": LONG.to_feather,
    "saved": lambda path: data_set().save_to_disk(path, num_shards=2),
    "numpy-cells.csv": lambda path: data_set().to_csv(path),
    "python-cells.csv": pandas.DataFrame(LISTS).to_csv,
    "table.xlsx": LONG.to_excel,
    "lists.xlsx": lambda path: pandas.DataFrame(LISTS).to_excel(path, index=False, startrow=2, startcol=1),
    "table.csv.gz": LONG.to_csv,
    "lines.jsonl.gz": lambda path: LONG.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda path, orient=orient: LONG.to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table", "values")
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_as_its_library_writes_it(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert by_name(tmp_path / name) == CAPTIONS


OBJECTS = {
    "frame": lambda: LONG,
    "frame by id": lambda: LONG.set_index("image"),
    "frame of arrays": lambda: data_set().to_pandas(),
    "series": lambda: pandas.Series(CAPTIONS),
    "series with repeats": lambda: LONG.set_index("image")["captions"],
    "columns": lambda: LISTS,
    "data set": data_set,
    "selected rows": lambda: datasets.concatenate_datasets([data_set()] * 2).select([3, 1, 5]),
    "streamed": lambda: data_set().to_iterable_dataset(),
    "arrow": lambda: data_set().data.table,
}


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_in_memory(name):
    assert by_name(OBJECTS[name]()) == CAPTIONS


def test_splits_may_have_any_names(tmp_path):
    parts = datasets.DatasetDict(train=data_set().select([0]), unseen_birds=data_set().select([1, 2]))
    parts.save_to_disk(tmp_path / "saved")
    for split, part in parts.items():
        (tmp_path / "hub" / "data").mkdir(parents=True, exist_ok=True)
        part.to_parquet(tmp_path / "hub" / "data" / f"{split}-00000-of-00001.parquet")
    (tmp_path / "keyed.json").write_text(json.dumps({split: part.to_list() for split, part in parts.items()}))
    for given in (parts, tmp_path / "saved", tmp_path / "hub", tmp_path / "keyed.json"):
        assert by_name(given) == CAPTIONS
        assert list(by_name(given, "unseen_birds")) == ["b.jpg", "c.jpg"]


def test_two_data_sets_in_one_folder_are_never_mixed(tmp_path):
    for language in ("en", "de"):
        (tmp_path / language).mkdir()
        data_set().to_parquet(tmp_path / language / "train-00000-of-00001.parquet")
    with pytest.raises(DataError, match="several data sets"):
        by_name(tmp_path)


def test_a_workbook_with_a_title_empty_rows_and_a_sheet_of_notes(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["These are my notes"])
    sheet = book.create_sheet("captions")
    for row in (["My captions"], [], ["IMAGE", "Caption"], *LONG.to_numpy().tolist(), [None, None]):
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    assert by_name(tmp_path / "book.xlsx") == CAPTIONS
    book.copy_worksheet(sheet)
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(DataError, match="has the sheets 'captions', 'captions Copy'"):
        by_name(tmp_path / "book.xlsx")


def test_embedded_photos_are_unpacked_byte_for_byte_and_mended(tmp_path):
    photos = [{"bytes": name.encode() * 9, "path": f"../../{name}"} for name in CAPTIONS]
    pandas.DataFrame({"image": photos, "captions": LISTS["captions"]}).to_parquet(path := tmp_path / "data.parquet")
    for _ in range(2):
        examples = read_examples(path, cache=tmp_path / "cache")
        assert [each.path.read_bytes() for each in examples] == [photo["bytes"] for photo in photos]
        assert all(each.path.resolve().is_relative_to(tmp_path / "cache") for each in examples)
        examples[0].path.write_bytes(b"damaged")


@pytest.mark.parametrize(("encoding", "caption"), [("cp1252", "Un café très noir"), ("gbk", "一只狗在草地上跑")])
def test_another_encoding_must_be_named(tmp_path, encoding, caption):
    (path := tmp_path / "t.csv").write_bytes(f"image,caption\na.jpg,{caption}\n".encode(encoding))
    with pytest.raises(DataError, match=r"line 2: not UTF-8.*--encoding"):
        by_name(path)
    assert by_name(path, encoding=encoding) == by_name(path, encoding=f"{path}={encoding}") == {"a.jpg": [caption]}
    path.write_text(f"image,caption\na.jpg,{caption}\n", "utf-8")
    with pytest.raises(DataError, match="--encoding"):
        by_name(path, encoding=encoding)


@pytest.mark.parametrize("name", ["hub.parquet", "table.feather", "table.xlsx", "table.csv.gz"])
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match=f"{name}.*damaged"):
        by_name(path)


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused(tmp_path):
    huge, packed = b" " * (64 << 20), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", huge)
    for name, content in (("t.xlsx", packed.getvalue()), ("t.csv.gz", gzip.compress(huge))):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match="limit"):
            by_name(tmp_path / name)


@pytest.mark.parametrize(("name", "package"), [("hub.parquet", "pyarrow"), ("table.xlsx", "openpyxl")])
def test_a_missing_reader_names_a_line_that_needs_no_clone(tmp_path, monkeypatch, name, package):
    WRITERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CapcriticError, match=f'pip install.* "{package}>='):
        by_name(tmp_path / name)
