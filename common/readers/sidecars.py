"""Captions in small files that are named after their photos: `.txt`, `.caption` or `.json`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from capcritic.common.errors import DataError
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.cells import MISSING, captions_in
from capcritic.common.readers.json_text import parse_json
from capcritic.common.readers.lines import Lines, decode_text, read_text
from capcritic.common.readers.listing import visible_files
from capcritic.common.readers.names import names_captions, names_ids, plain
from capcritic.common.readers.options import Reading, option
from capcritic.common.readers.prose import ends_a_sentence, is_a_tag_list, share
from capcritic.common.readers.roles import require_one_of
from capcritic.common.readers.rows import SPLIT_NAMES, Embedded, Purpose
from capcritic.common.readers.sidecar_lines import filled, lines_are_references, one_caption
from capcritic.common.readers.table import Table

_TEXT_SUFFIXES = ("txt", "caption")
SUFFIXES = (*_TEXT_SUFFIXES, "json")
_FILES_PROBED = 20
_is_an_image = re.compile(rf"[^.].*{IMAGE_SUFFIX}", re.DOTALL).fullmatch

_TextFiles = list[list[str] | None]
"""For each sample, the stripped lines of one kind of sidecar, or None if it has no such file."""


class Sidecar(NamedTuple):
    path: Path
    content: bytes | None = None
    """The file's bytes, if it is a member of an archive."""

    def text(self, reading: Reading) -> str:
        return read_text(self.path, reading) if self.content is None else decode_text(self.content, self.path, reading)


class Sample(NamedTuple):
    photo: str | Embedded
    sidecars: Mapping[str, Sidecar]
    """The sidecar files, by suffix."""
    path: Path
    """The photo's, for messages about a sample that has no sidecar."""


def read_sidecar_folder(folder: Path, purpose: Purpose, reading: Reading) -> tuple[Table, bool]:
    """The sidecars in the folder and those below it, and whether the photos are there too."""
    suffixes = SUFFIXES if reading.version >= 2 else ("txt",)
    depth = len(folder.parts)  # Path.relative_to would take as long as reading the files.
    paths = {"/".join(path.parts[depth:]): path for path in visible_files(folder)}
    by_stem: dict[str, dict[str, Sidecar]] = {}
    spellings: dict[str, str] = {}
    for name, path in paths.items():
        stem, _, suffix = name.rpartition(".")
        if suffix.lower() in suffixes:
            by_stem.setdefault(stem.lower(), {})[suffix.lower()] = Sidecar(path)
            spellings.setdefault(stem.lower(), stem)

    photos = [name for name, path in paths.items() if _is_an_image(path.name)]
    samples = []
    for name in photos:
        sidecars = by_stem.get(name.lower().rpartition(".")[0], {}) | by_stem.get(name.lower(), {})
        samples.append(Sample(name, sidecars, paths[name]))
    if not photos:
        # Without photos to go by, a JSON file beside text files is a log or a configuration.
        with_text = {stem: files for stem, files in by_stem.items() if files.keys() != {"json"}}
        stems = with_text or (by_stem if len(by_stem) > 1 else {})
        samples = [Sample(spellings[stem], sidecars, folder) for stem, sidecars in stems.items()]

    table = table_of_samples(samples, str(folder), purpose, reading)
    names = table.columns.get("image", ())
    splits = [SPLIT_NAMES.get(name.partition("/")[0].lower()) if "/" in name else None for name in names]
    return replace(table, splits=splits) if any(splits) else table, bool(photos)


def table_of_samples(samples: Sequence[Sample], source: str, purpose: Purpose, reading: Reading) -> Table:
    """Each kind of text file is a column, and so is each field of the JSON. It is empty if none holds a caption."""
    texts = _text_files(samples, reading)
    named = {plain(name) for name in (*reading.named_columns, *(condition.field for condition in reading.where))}
    prose = {suffix: files for suffix, files in texts.items() if suffix in named or not _are_tags(files)}
    json_has_captions = _json_has_captions(samples, prose, reading)
    kept = prose if prose or json_has_captions else texts
    reads_json = any("json" in sample.sidecars for sample in samples) and bool(json_has_captions or named - {*texts})

    columns = {suffix: _captions_in(files, source, purpose, reading) for suffix, files in kept.items()}
    is_one_column = len(texts) == 1 and not reads_json
    if is_one_column:
        columns = {"caption": columns.popitem()[1]}
    if reads_json:
        columns |= _json_columns(samples, columns, source, reading)
    if len(kept) == 1:  # With two kinds, a photo may have either.
        name = next(iter(columns))
        columns[name] = [[] if cell is MISSING else cell for cell in columns[name]]

    suffixes = [*kept, "json"] if reads_json else list(kept)

    def place(row: int) -> str:
        sidecars = samples[row].sidecars
        return str(next((sidecars[suffix].path for suffix in suffixes if suffix in sidecars), samples[row].path))

    table = Table.of_columns([("image", [sample.photo for sample in samples]), *columns.items()], source, place)
    table = replace(table, named=not is_one_column)
    if reading.kept_columns:
        table = replace(table, hidden_columns=_json_fields(samples, source, reading).unflattened_columns())
    if not columns:
        return table.only([])
    rivals = [name for name in table.columns if name in (*kept, "caption", "captions", "json.caption")]
    if len(rivals) > 1 and not reading.names_captions(purpose):
        require_one_of(table, rivals, purpose)
    if purpose == "predictions":
        return table.only(
            [row for row, sample in enumerate(samples) if not sample.sidecars.keys().isdisjoint(suffixes)]
        )
    return table


def _text_files(samples: Sequence[Sample], reading: Reading) -> dict[str, _TextFiles]:
    """Returns the lines by suffix, leaving out a kind of which no file has any text."""

    def lines_of(sidecar: Sidecar | None) -> list[str] | None:
        if sidecar is None:
            return None
        return [line.strip() for line in Lines.of(sidecar.text(reading), sidecar.path).texts]

    kinds = {suffix: [lines_of(sample.sidecars.get(suffix)) for sample in samples] for suffix in _TEXT_SUFFIXES}
    return {suffix: files for suffix, files in kinds.items() if any(map(filled, filter(None, files)))}


def _are_tags(files: _TextFiles) -> bool:
    texts = ["\n".join(lines) for lines in files[:: len(files) // 100 + 1] if lines and filled(lines)]
    return share(texts, is_a_tag_list) > 0.5


def _json_has_captions(samples: Sequence[Sample], prose: Mapping[str, _TextFiles], reading: Reading) -> bool:
    """Beside text files, the JSON is usually only about the photo or repeats them, so a few files are probed."""
    rows = [row for row, sample in enumerate(samples) if "json" in sample.sidecars][:_FILES_PROBED]
    for row in rows:
        if not prose:
            if any(map(names_captions, _record_in(samples[row].sidecars["json"], reading))):
                return True
            continue
        with suppress(DataError):
            record = _record_in(samples[row].sidecars["json"], reading)
            words = " ".join(captions_in(record.get("caption") or record.get("captions"))).split()
            if words and all(" ".join(files[row] or ()).split() != words for files in prose.values()):
                return True
    return False


def _record_in(sidecar: Sidecar, reading: Reading) -> dict[str, Any]:
    document = parse_json(sidecar.text(reading), str(sidecar.path))
    return document if isinstance(document, dict) else {"caption": document}


def _json_fields(samples: Sequence[Sample], source: str, reading: Reading) -> Table:
    records = [_record_in(sample.sidecars["json"], reading) if "json" in sample.sidecars else {} for sample in samples]
    return Table.of_records(records, source, lambda row: str(samples[row].path))


def _json_columns(
    samples: Sequence[Sample], texts: Mapping[str, Any], source: str, reading: Reading
) -> dict[str, list[Any]]:
    """A field that could be taken for the photo's own name, or for a text file, is named as in `json.url`."""
    fields = _json_fields(samples, source, reading)
    columns = {}
    for name, cells in fields.columns.items():
        is_taken = names_ids(name) or plain(name) in texts
        columns[f"json.{name}" if is_taken else name] = [None if cell is MISSING else cell for cell in cells]
    return columns


def _captions_in(files: _TextFiles, source: str, purpose: Purpose, reading: Reading) -> list[Any]:
    if purpose == "predictions":
        return [MISSING if lines is None else ["\n".join(filled(lines))] for lines in files]
    if reading.version < 2 or reading.reference_separator:
        by_line: bool | None = True
    elif reading.reference_separator == "":
        by_line = False
    else:
        files = _without_lines_of_tags(files)
        by_line = lines_are_references([*filter(None, files)])
    if by_line is None:
        raise _two_readings(files, source)

    def captions(lines: list[str]) -> list[str]:
        if by_line or not filled(lines):
            return filled(lines)
        return [one_caption(lines, keep_paragraphs=purpose == "training")]

    return [MISSING if lines is None else captions(lines) for lines in files]


def _without_lines_of_tags(files: _TextFiles) -> _TextFiles:
    """Some tools write a photo's tags on a line of their own, above or below its caption."""

    def is_tags(line: str) -> bool:
        return line.count(",") >= 3 and is_a_tag_list(line) and not ends_a_sentence(line)

    def has_both(lines: list[str]) -> bool:
        return any(map(is_tags, lines)) and any(map(ends_a_sentence, lines))

    sample = [lines for lines in files[:: len(files) // 100 + 1] if lines]
    if sum(map(has_both, sample)) <= len(sample) / 2:
        return files
    return [lines and [line for line in lines if not is_tags(line)] for lines in files]


def _two_readings(files: _TextFiles, source: str) -> DataError:
    lines = next(lines for lines in files if lines and len(filled(lines)) > 1)
    starts = [line[:60] for line in filled(lines)[:3]]
    by_line = option("reference-separator", r"'\n'")
    return DataError(
        f"The text files in {source} can be read in two ways:\n"
        f"  a reference on each line, such as {starts!r}, with {by_line}\n"
        f"  one caption in each file, such as {one_caption(lines, False)[:180]!r}, with "
        f"{option('reference-separator', 'none')}"
    )
