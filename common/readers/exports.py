"""Recognises the output of model APIs and of Label Studio, and supplies the paths that the user would have to name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from capcritic.common.completions.json_answers import starts_as_json
from capcritic.common.errors import DataError, format_indented_list
from capcritic.common.readers.names import NameHint, classify_name, is_image_name, is_nested
from capcritic.common.readers.options import ReadOptions, caption_flag, format_option
from capcritic.common.readers.paths import add_path_columns, column_to_path, decode_json_strings, quote_key
from capcritic.common.readers.rows import Purpose, has_image_suffix
from capcritic.common.readers.table import Table

# Maps the key of an API's list of answers, and a key that each answer has, to the path from the list to the text.
_API_ANSWER_PATHS = {
    ("choices", "message"): "[].message.content",  # OpenAI's chat completions, and servers that copy them.
    ("choices", "text"): "[].text",
    ("output", "content"): "[?type=='message'].join('', content[].text)",  # OpenAI's responses.
    ("candidates", "content"): "[?content.parts].join('', content.parts[?!thought].text)",  # Gemini.
}
_API_METADATA_KEYS = ("index", "finish_reason", "finishReason", "type")
# Vertex AI's batches have no ids, but they repeat the request, which names the photo.
_VERTEX_PHOTO_PATH = "request.contents[].parts[].not_null(fileData.fileUri, file_data.file_uri) | [0]"
_MAX_ANSWER_DEPTH = 3
_CELLS_SAMPLED = 5


def add_caption_path_columns(table: Table, purpose: Purpose, reading: ReadOptions) -> tuple[Table, ReadOptions]:
    """Returns the table with a column for each path to its captions or photos, and the options that name them.

    If the user named no caption column and the table is a known export, the options get that export's paths.
    """
    if table.has_column_names and not reading.has_caption_column(purpose) and reading.version >= 2:
        reading = _apply_export_defaults(table, purpose, reading)
    caption_paths = [reading.prediction_column or ""] if purpose == "predictions" else reading.reference_columns
    return add_path_columns(table, [*caption_paths, *reading.photo_columns]), reading


def _apply_export_defaults(table: Table, purpose: Purpose, reading: ReadOptions) -> ReadOptions:
    record_samples = _sample_record_columns(table)
    if not record_samples or _has_plain_caption_column(table, purpose, record_samples):
        return reading
    path = _find_label_studio_path(table, purpose) or _find_api_path(record_samples)
    if path is None or path == reading.prediction_column:
        return reading

    if purpose == "predictions":
        reading = replace(reading, prediction_column=path)
    else:
        reading = replace(reading, reference_columns=(path,))

    if any(is_image_name(name) and not is_nested(name) for name in table.columns):
        return reading
    # A batch has an `id` that the API made up. The user's own id is in `custom_id`.
    if "custom_id" in table.columns:
        reading = replace(reading, id_columns=(*reading.id_columns, "custom_id"))
    return replace(reading, photo_column=reading.photo_column or _find_photo_path(table))


def _sample_record_columns(table: Table) -> dict[str, list[Any]]:
    """Returns a few cells of each column that holds records or JSON."""
    samples = {}
    for name in table.columns:
        cells = table.sample(name)[:_CELLS_SAMPLED]
        if any(_holds_records(cell) for cell in cells):
            samples[name] = cells
    return samples


def _holds_records(cell: Any) -> bool:
    first_item = cell[0] if isinstance(cell, list) else cell
    return isinstance(first_item, Mapping) or (isinstance(first_item, str) and bool(starts_as_json(first_item)))


def _has_plain_caption_column(table: Table, purpose: Purpose, record_samples: Mapping[str, Any]) -> bool:
    """Returns whether a top-level column of text is clearly named for the captions, so that no path is needed."""
    hints = [NameHint.PREDICTION] if purpose == "predictions" else [NameHint.REFERENCE, NameHint.CAPTION]
    for name in table.columns:
        if name in record_samples or is_nested(name):
            continue
        name_info = classify_name(name)
        if name_info.exact and name_info.hint in hints and table.sample(name):
            return True
    return False


def _find_api_path(record_samples: Mapping[str, list[Any]]) -> str | None:
    for name, cells in record_samples.items():
        for cell in cells:
            path = _find_path_to_answers(decode_json_strings(cell), name.rpartition(".")[2], column_to_path(name))
            if path:
                return path
    return None


def _find_path_to_answers(value: Any, key: str, path: str, depth: int = 0) -> str | None:
    """Searches a value for an API's answers, and returns the path to their text. `key` and `path` lead to the value."""
    if isinstance(value, list):
        for (list_key, answer_key), text_path in _API_ANSWER_PATHS.items():
            if key == list_key and any(_is_api_answer(item, answer_key) for item in value):
                return path + text_path
    elif isinstance(value, Mapping) and depth < _MAX_ANSWER_DEPTH:
        for inner_key, inner_value in value.items():
            inner_path = _find_path_to_answers(inner_value, inner_key, f"{path}.{quote_key(inner_key)}", depth + 1)
            if inner_path:
                return inner_path
    return None


def _is_api_answer(item: Any, answer_key: str) -> bool:
    """Returns whether a record is an API's answer.

    A data set's own `choices` or `candidates` lack an API's metadata.
    """
    if not isinstance(item, Mapping) or answer_key not in item:
        return False
    return isinstance(item[answer_key], Mapping) or any(key in item for key in _API_METADATA_KEYS)


def _find_label_studio_path(table: Table, purpose: Purpose) -> str | None:
    """Returns the path to the form's text area, or None. Raises `DataError` if the form has several.

    A Label Studio task has a list of annotations and a list of predictions, each with a result for every field.
    """
    columns = ["predictions", "annotations"] if purpose == "predictions" else ["annotations"]
    for column in columns:
        if column not in table.columns:
            continue
        example_by_path = {
            f"{column}[?!was_cancelled].result[] | [?from_name=='{field}'].value.text[]": example
            for field, example in _find_text_areas(table.sample(column)).items()
        }
        if len(example_by_path) > 1:
            choices = [f'"{path}", such as {example!r:.80}' for path, example in example_by_path.items()]
            flag = caption_flag(purpose)
            raise DataError(
                f"{table.source} has several fields of text:{format_indented_list(choices)}\n"
                f"Say which with {format_option(flag, 'PATH')}."
            )
        if example_by_path:
            return next(iter(example_by_path))
    return None


def _find_text_areas(cells: list[Any]) -> dict[str, Any]:
    """Returns the name of each text area of a Label Studio form, with an example of its values."""
    examples: dict[str, Any] = {}
    for cell in cells:
        for annotation in _list_records(cell):
            for result in _list_records(annotation.get("result")):
                if result.get("type") == "textarea" and isinstance(result.get("value"), Mapping):
                    examples.setdefault(str(result.get("from_name")), result["value"].get("text"))
    return examples


def _list_records(value: Any) -> list[Mapping[Any, Any]]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, Mapping)]


def _find_photo_path(table: Table) -> str | None:
    """Returns the path to the photo in a Vertex AI request or in a Label Studio task's `data`, or None."""
    if "request.contents" in table.columns:
        return _VERTEX_PHOTO_PATH
    for name in table.columns:
        if name.startswith("data.") and has_image_suffix(str(table.sample(name)[:1])):
            return name
    return None
