"""Reads captions from sidecars: `.txt`, `.caption` or `.json` files that are named after their photos."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from capcritic.common.errors import DataError
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.cells import MISSING, parse_captions
from capcritic.common.readers.json_text import parse_json
from capcritic.common.readers.lines import Lines, decode_text, read_text
from capcritic.common.readers.listing import visible_files
from capcritic.common.readers.names import is_caption_name, is_id_name, normalize_column_name
from capcritic.common.readers.options import ReadOptions, format_option
from capcritic.common.readers.prose import fraction_passing, has_sentence_ending, is_tag_list
from capcritic.common.readers.roles import require_unambiguous
from capcritic.common.readers.rows import SPLIT_NAMES, EmbeddedPhoto, Purpose
from capcritic.common.readers.sidecar_lines import join_caption_lines, lines_are_references, non_blank_lines
from capcritic.common.readers.table import Table

_TEXT_SUFFIXES = ("txt", "caption")
SIDECAR_SUFFIXES = (*_TEXT_SUFFIXES, "json")
_JSON_FILES_PROBED = 20
_TEXT_FILES_SAMPLED = 100
_is_photo_name = re.compile(rf"[^.].*{IMAGE_SUFFIX}", re.DOTALL).fullmatch

_TextFiles = list[list[str] | None]
"""The stripped lines of each sample's sidecar with one suffix, or None for a sample that has no such file."""


class Sidecar(NamedTuple):
    """A file that holds the captions or the metadata of one photo."""

    path: Path
    content: bytes | None = None
    """The file's bytes, if it is a member of an archive."""

    def read_text(self, reading: ReadOptions) -> str:
        if self.content is None:
            return read_text(self.path, reading)
        return decode_text(self.content, self.path, reading)


class Sample(NamedTuple):
    """A photo with its sidecars."""

    photo: str | EmbeddedPhoto
    sidecars: Mapping[str, Sidecar]
    """The sidecar files, by suffix."""
    path: Path
    """The photo's path, for messages about a sample that has no sidecar."""


def read_sidecar_folder(folder: Path, purpose: Purpose, reading: ReadOptions) -> tuple[Table, bool]:
    """Returns the table of the sidecars in a folder and its subfolders, and whether the photos are there too."""
    samples, has_photos = _find_samples(folder, SIDECAR_SUFFIXES if reading.version >= 2 else ("txt",))
    table = table_from_samples(samples, str(folder), purpose, reading)

    # A photo such as train/1.jpg is in the split that its top folder is named after.
    photo_names = table.columns.get("image", ())
    splits = [SPLIT_NAMES.get(name.partition("/")[0].lower()) if "/" in name else None for name in photo_names]
    if any(splits):
        table = replace(table, splits=splits)
    return table, has_photos


def _find_samples(folder: Path, suffixes: Sequence[str]) -> tuple[list[Sample], bool]:
    """Returns the folder's samples, and whether the folder has photos.

    There is a sample for each photo. In a folder without photos, there is a sample for each name that sidecars have.
    """
    depth = len(folder.parts)  # Path.relative_to would take as long as reading the files.
    path_by_name = {"/".join(path.parts[depth:]): path for path in visible_files(folder)}

    sidecars_by_stem: dict[str, dict[str, Sidecar]] = {}
    stem_spellings: dict[str, str] = {}
    for name, path in path_by_name.items():
        stem, _, suffix = name.rpartition(".")
        if suffix.lower() in suffixes:
            sidecars_by_stem.setdefault(stem.lower(), {})[suffix.lower()] = Sidecar(path)
            stem_spellings.setdefault(stem.lower(), stem)

    samples = []
    for name, path in path_by_name.items():
        if _is_photo_name(path.name):
            # Both 1.txt and 1.jpg.txt belong to 1.jpg.
            stem = name.lower().rpartition(".")[0]
            sidecars = sidecars_by_stem.get(stem, {}) | sidecars_by_stem.get(name.lower(), {})
            samples.append(Sample(name, sidecars, path))
    if samples:
        return samples, True

    # Without photos to go by, a JSON file that is alone or beside text files is a log or a configuration.
    stems = [stem for stem, sidecars in sidecars_by_stem.items() if sidecars.keys() != {"json"}]
    if not stems and len(sidecars_by_stem) > 1:
        stems = list(sidecars_by_stem)
    return [Sample(stem_spellings[stem], sidecars_by_stem[stem], folder) for stem in stems], False


def table_from_samples(samples: Sequence[Sample], source: str, purpose: Purpose, reading: ReadOptions) -> Table:
    """Returns a table with a column for each suffix of text files, and a column for each field of the JSON files.

    The table is empty if no sidecar holds a caption.
    """
    all_texts = _read_text_files(samples, reading)
    caption_texts, reads_json = _choose_sidecars(samples, all_texts, reading)
    has_named_columns = len(all_texts) != 1 or reads_json

    columns: dict[str, list[Any]] = {}
    for suffix, files in caption_texts.items():
        columns[suffix if has_named_columns else "caption"] = _parse_text_files(files, source, purpose, reading)
    if reads_json:
        columns |= _read_json_columns(samples, list(columns), source, reading)
    if len(caption_texts) == 1:
        # A photo without the file has no captions. With two suffixes the cell stays missing, as the photo may have
        # either file.
        text_column = next(iter(columns))
        columns[text_column] = [[] if cell is MISSING else cell for cell in columns[text_column]]

    suffixes = [*caption_texts, "json"] if reads_json else list(caption_texts)

    def place(row: int) -> str:
        sample = samples[row]
        sidecar_paths = [sample.sidecars[suffix].path for suffix in suffixes if suffix in sample.sidecars]
        return str(sidecar_paths[0] if sidecar_paths else sample.path)

    photos = [sample.photo for sample in samples]
    table = Table.from_columns([("image", photos), *columns.items()], source, place)
    table = replace(table, has_column_names=has_named_columns)
    if not columns:
        return table.take_rows([])
    if reading.kept_columns:
        table = replace(table, hidden_columns=_read_json_table(samples, source, reading).unflattened_columns())

    candidates = [name for name in table.columns if name in (*caption_texts, "caption", "captions", "json.caption")]
    if len(candidates) > 1 and not reading.has_caption_column(purpose):
        require_unambiguous(table, candidates, purpose)

    if purpose == "predictions":
        rows = [row for row, sample in enumerate(samples) if not sample.sidecars.keys().isdisjoint(suffixes)]
        return table.take_rows(rows)
    return table


def _read_text_files(samples: Sequence[Sample], reading: ReadOptions) -> dict[str, _TextFiles]:
    """Returns the text sidecars' lines by suffix, leaving out a suffix whose files are all blank."""
    files_by_suffix = {}
    for suffix in _TEXT_SUFFIXES:
        files = [_read_lines(sample.sidecars.get(suffix), reading) for sample in samples]
        if any(lines and non_blank_lines(lines) for lines in files):
            files_by_suffix[suffix] = files
    return files_by_suffix


def _read_lines(sidecar: Sidecar | None, reading: ReadOptions) -> list[str] | None:
    if sidecar is None:
        return None
    lines = Lines.from_text(sidecar.read_text(reading), sidecar.path)
    return [line.strip() for line in lines.texts]


def _choose_sidecars(
    samples: Sequence[Sample], all_texts: dict[str, _TextFiles], reading: ReadOptions
) -> tuple[dict[str, _TextFiles], bool]:
    """Returns the text files to take captions from, and whether to read the JSON files too.

    Files of tags are used only if the user names their suffix, or if nothing else holds captions.
    """
    user_columns = {normalize_column_name(name) for name in reading.named_columns}
    user_columns |= {normalize_column_name(condition.field) for condition in reading.where}
    prose_texts = {
        suffix: files for suffix, files in all_texts.items() if suffix in user_columns or not _are_tags(files)
    }
    json_has_captions = _json_has_captions(samples, prose_texts, reading)

    user_names_json_field = bool(user_columns - all_texts.keys())
    has_json = any("json" in sample.sidecars for sample in samples)
    reads_json = has_json and (json_has_captions or user_names_json_field)
    caption_texts = prose_texts if prose_texts or json_has_captions else all_texts
    return caption_texts, reads_json


def _sample_files(files: _TextFiles) -> list[list[str]]:
    step = len(files) // _TEXT_FILES_SAMPLED + 1
    return [lines for lines in files[::step] if lines]


def _are_tags(files: _TextFiles) -> bool:
    texts = ["\n".join(lines) for lines in _sample_files(files) if non_blank_lines(lines)]
    return fraction_passing(texts, is_tag_list) > 0.5


def _json_has_captions(samples: Sequence[Sample], prose_texts: Mapping[str, _TextFiles], reading: ReadOptions) -> bool:
    """Returns whether the first few JSON files have captions of their own.

    Beside text files, the JSON usually holds only metadata, or repeats the text files' captions.
    """
    rows = [row for row, sample in enumerate(samples) if "json" in sample.sidecars]
    for row in rows[:_JSON_FILES_PROBED]:
        sidecar = samples[row].sidecars["json"]
        if not prose_texts:
            if any(is_caption_name(key) for key in _read_json_record(sidecar, reading)):
                return True
            continue

        with suppress(DataError):
            record = _read_json_record(sidecar, reading)
            json_words = _split_words(parse_captions(record.get("caption") or record.get("captions")))
            if json_words and all(_split_words(files[row] or []) != json_words for files in prose_texts.values()):
                return True
    return False


def _split_words(texts: Sequence[str]) -> list[str]:
    return " ".join(texts).split()


def _read_json_record(sidecar: Sidecar | None, reading: ReadOptions) -> dict[str, Any]:
    if sidecar is None:
        return {}
    document = parse_json(sidecar.read_text(reading), str(sidecar.path))
    return document if isinstance(document, dict) else {"caption": document}


def _read_json_table(samples: Sequence[Sample], source: str, reading: ReadOptions) -> Table:
    records = [_read_json_record(sample.sidecars.get("json"), reading) for sample in samples]
    return Table.from_records(records, source, lambda row: str(samples[row].path))


def _read_json_columns(
    samples: Sequence[Sample], text_columns: Collection[str], source: str, reading: ReadOptions
) -> dict[str, list[Any]]:
    """Returns a column for each field of the JSON files.

    A field that could be mistaken for the photo's own name, or for a text file's column, gets the prefix `json.`, as in
    `json.url`.
    """
    columns = {}
    for name, cells in _read_json_table(samples, source, reading).columns.items():
        needs_prefix = is_id_name(name) or normalize_column_name(name) in text_columns
        columns[f"json.{name}" if needs_prefix else name] = [None if cell is MISSING else cell for cell in cells]
    return columns


def _parse_text_files(files: _TextFiles, source: str, purpose: Purpose, reading: ReadOptions) -> list[Any]:
    """Returns the list of captions in each file, or `MISSING` where there is no file."""
    if purpose == "predictions":
        return [MISSING if lines is None else ["\n".join(non_blank_lines(lines))] for lines in files]

    one_reference_per_line: bool | None
    if reading.version < 2 or reading.reference_separator:
        one_reference_per_line = True
    elif reading.reference_separator == "":
        one_reference_per_line = False
    else:
        files = _drop_tag_lines(files)
        one_reference_per_line = lines_are_references([lines for lines in files if lines])
    if one_reference_per_line is None:
        raise _ambiguous_lines_error(files, source)

    def parse(lines: list[str]) -> list[str]:
        texts = non_blank_lines(lines)
        if one_reference_per_line or not texts:
            return texts
        return [join_caption_lines(lines, keep_paragraphs=purpose == "training")]

    return [MISSING if lines is None else parse(lines) for lines in files]


def _drop_tag_lines(files: _TextFiles) -> _TextFiles:
    """Removes the line of tags that some tools write above or below a caption, if most files have one."""

    def is_tag_line(line: str) -> bool:
        return line.count(",") >= 3 and is_tag_list(line) and not has_sentence_ending(line)

    def has_tags_and_sentence(lines: list[str]) -> bool:
        return any(is_tag_line(line) for line in lines) and any(has_sentence_ending(line) for line in lines)

    def without_tags(lines: list[str]) -> list[str]:
        return [line for line in lines if not is_tag_line(line)]

    sample = _sample_files(files)
    if sum(has_tags_and_sentence(lines) for lines in sample) <= len(sample) / 2:
        return files
    return [None if lines is None else without_tags(lines) for lines in files]


def _ambiguous_lines_error(files: _TextFiles, source: str) -> DataError:
    lines = next(lines for lines in files if lines and len(non_blank_lines(lines)) > 1)
    as_references = [line[:60] for line in non_blank_lines(lines)[:3]]
    as_one_caption = join_caption_lines(lines, keep_paragraphs=False)[:180]
    split_option = format_option("reference-separator", r"'\n'")
    return DataError(
        f"The text files in {source} can be read in two ways:\n"
        f"  a reference on each line, such as {as_references!r}, with {split_option}\n"
        f"  one caption in each file, such as {as_one_caption!r}, with {format_option('reference-separator', 'none')}"
    )
