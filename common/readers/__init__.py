"""Caption files, read into examples."""

from pathlib import Path

from capcritic.common.dataset import Example
from capcritic.common.errors import DataError
from capcritic.common.readers.flickr8k import TOKEN_FILE, find_token_file, read_flickr8k
from capcritic.common.readers.jsonl import read_jsonl

_FORMATS = f"DATA is a Flickr8k folder (with {TOKEN_FILE}) or a .jsonl file of images and captions."


def read_examples(path: Path) -> list[Example]:
    if not path.exists():
        raise DataError(f"{path} does not exist. {_FORMATS}")
    if path.is_dir():
        token_file = find_token_file(path)
        if token_file is None:
            raise DataError(f"{path} has no {TOKEN_FILE}. {_FORMATS}")
        examples = read_flickr8k(token_file, root=path)
    elif path.name.lower() == TOKEN_FILE.lower():
        examples = read_flickr8k(path, root=path.parent)
    elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        examples = read_jsonl(path)
    else:
        raise DataError(f"{path} is not in a format that can be read. {_FORMATS}")
    if not examples:
        raise DataError(f"{path} holds no captions.")
    return examples
