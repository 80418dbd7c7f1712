"""Finding the captions in a folder."""

import re
from pathlib import Path

from capcritic.common.dataset import Split
from capcritic.common.errors import DataError, listed
from capcritic.common.readers.flickr8k import TOKEN_FILE
from capcritic.common.readers.lines import numbered_lines, read_text
from capcritic.common.readers.listing import entries_of
from capcritic.common.readers.rows import IMAGE_SUFFIX, SPLIT_NAMES, Purpose, Row

_is_metadata = re.compile(r"metadata\.(?:jsonl|csv)").fullmatch
_coco_annotations = re.compile(r"captions_(train|val)\d{4}\.json").fullmatch
_is_named_as_captions = re.compile(
    r"dataset_\w+\.json|captions\.(?:txt|csv|tsv|jsonl?)|results\.csv|.*\.token"
).fullmatch
_is_an_image = re.compile(rf"[^.].*{IMAGE_SUFFIX}", re.DOTALL).fullmatch


def caption_files_in(folder: Path) -> dict[Path, Split | None]:
    """The caption files of a known layout, each with the split that its name or place gives it."""
    entries = entries_of(folder)

    def inside(name: str) -> dict[str, Path]:
        return entries_of(entries[name]) if name in entries and entries[name].is_dir() else {}

    if token_file := (inside("flickr8k_text") or entries).get(TOKEN_FILE.lower()):
        return {token_file: None}
    if metadata := [path for name, path in entries.items() if _is_metadata(name)]:
        return {_only(metadata, folder): None}

    found: dict[Split, list[Path]] = {}
    for subfolder, split in SPLIT_NAMES.items():
        found.setdefault(split, []).extend(path for name, path in inside(subfolder).items() if _is_metadata(name))
    if not any(found.values()):
        for name, path in (inside("annotations") or entries).items():
            if coco := _coco_annotations(name):
                found[SPLIT_NAMES[coco[1]]].append(path)
    if any(found.values()):
        return {_only(paths, folder): split for split, paths in found.items() if paths}

    named = [path for name, path in entries.items() if _is_named_as_captions(name)]
    return {_only(named, folder): None} if named else {}


def read_text_files(folder: Path, purpose: Purpose) -> list[Row]:
    """A `.txt` beside each image, in the folder and those below it. Scoring needs only the text files."""
    visible = (path for path in folder.rglob("*") if not any(part[0] == "." for part in path.relative_to(folder).parts))
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(visible, key=str)}
    texts = {name.lower().removesuffix(".txt"): path for name, path in paths.items() if name.lower().endswith(".txt")}
    if not texts:
        return []
    images = [name for name, path in paths.items() if _is_an_image(path.name)]
    rows = []
    for name in images or [path.relative_to(folder).as_posix()[: -len(".txt")] for path in texts.values()]:
        file = texts.get(name.lower()) or texts.get(name.lower().rpartition(".")[0])
        captions = [line for _, line in numbered_lines(read_text(file), file)] if file else []
        if purpose == "predictions":
            if file is None:
                continue
            captions = ["\n".join(captions)]
        split = SPLIT_NAMES.get(name.partition("/")[0].lower()) if "/" in name else None
        rows.append(Row(str(file or paths[name]), None, name, captions, split))
    return rows if any(row.captions for row in rows) else []


def _only(paths: list[Path], folder: Path) -> Path:
    if len(paths) > 1:
        raise DataError(f"{folder} holds {listed([path.name for path in paths])}. Name the one file to read.")
    return paths[0]
