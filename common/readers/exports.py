"""The paths that the output of model APIs and of Label Studio needs, so that the user gives no option."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from capcritic.common.completions.json_answers import starts_as_json
from capcritic.common.errors import DataError, bulleted
from capcritic.common.readers.names import Hint, is_nested, names_images, text_name
from capcritic.common.readers.options import Reading, caption_flag, option
from capcritic.common.readers.paths import decoded, path_of_column, path_step, with_paths
from capcritic.common.readers.rows import Purpose, mentions_an_image
from capcritic.common.readers.table import Table

# For the key that holds an API's list of answers: a key that each answer has, and the path from there to its text.
_API_ANSWERS = {
    ("choices", "message"): "[].message.content",  # OpenAI's chat completions, and servers that copy them.
    ("choices", "text"): "[].text",
    ("output", "content"): "[?type=='message'].join('', content[].text)",  # OpenAI's responses.
    ("candidates", "content"): "[?content.parts].join('', content.parts[?!thought].text)",  # Gemini.
}
# Vertex AI's batches have no ids, but they repeat the request.
_PHOTO_OF_A_REQUEST = "request.contents[].parts[].not_null(fileData.fileUri, file_data.file_uri) | [0]"
_DEEPEST_ANSWER = 3


def with_caption_fields(table: Table, purpose: Purpose, reading: Reading) -> tuple[Table, Reading]:
    """Adds the columns of the paths to this side's captions. Where none is named, a known export names its own."""
    if table.named and not reading.names_captions(purpose) and reading.version >= 2:
        reading = _with_defaults(table, purpose, reading)
    paths = [reading.prediction_column or ""] if purpose == "predictions" else reading.reference_columns
    return with_paths(table, [*paths, reading.photo_column or ""]), reading


def _with_defaults(table: Table, purpose: Purpose, reading: Reading) -> Reading:
    records = _cells_with_records(table)
    if not records or _has_a_plain_caption_column(table, purpose, records):
        return reading
    path = _label_studio_path(table, purpose) or _api_path(records)
    if path is None or path == reading.prediction_column:
        return reading
    if purpose == "predictions":
        reading = replace(reading, prediction_column=path)
    else:
        reading = replace(reading, reference_columns=(path,))
    if any(names_images(name) and not is_nested(name) for name in table.columns):
        return reading
    # Beside the user's own `custom_id`, a batch has an `id` that the API made up.
    id_columns = (*reading.id_columns, "custom_id") if "custom_id" in table.columns else reading.id_columns
    return replace(reading, id_columns=id_columns, photo_column=reading.photo_column or _photo_field(table))


def _cells_with_records(table: Table) -> dict[str, list[Any]]:
    """A few cells of each column that holds records, or JSON."""

    def holds_records(cell: Any) -> bool:
        first = cell[0] if isinstance(cell, list) else cell
        return isinstance(first, Mapping) or (isinstance(first, str) and bool(starts_as_json(first)))

    samples = {name: table.sample(name)[:5] for name in table.columns}
    return {name: cells for name, cells in samples.items() if any(map(holds_records, cells))}


def _has_a_plain_caption_column(table: Table, purpose: Purpose, records: Mapping[str, Any]) -> bool:
    hints = [Hint.PREDICTION] if purpose == "predictions" else [Hint.REFERENCE, Hint.CAPTION]
    names = [name for name in table.columns if name not in records and not is_nested(name) and table.sample(name)]
    return any(text_name(name).exact and text_name(name).hint in hints for name in names)


def _api_path(records: Mapping[str, list[Any]]) -> str | None:
    for name, cells in records.items():
        for cell in cells:
            path = _path_to_answers(decoded(cell), name.rpartition(".")[2], path_of_column(name))
            if path:
                return path
    return None


def _path_to_answers(value: Any, key: str, path: str, depth: int = 0) -> str | None:
    if isinstance(value, list):
        for (list_key, answer_key), rest in _API_ANSWERS.items():
            if key == list_key and any(_is_an_answer(item, answer_key) for item in value):
                return path + rest
    elif isinstance(value, Mapping) and depth < _DEEPEST_ANSWER:
        for inner_key, inner in value.items():
            inner_path = _path_to_answers(inner, inner_key, f"{path}.{path_step(inner_key)}", depth + 1)
            if inner_path:
                return inner_path
    return None


def _is_an_answer(item: Any, answer_key: str) -> bool:
    """A data set's own `choices` or `candidates` have none of an API's bookkeeping."""
    bookkeeping = ("index", "finish_reason", "finishReason", "type")
    if not isinstance(item, Mapping) or answer_key not in item:
        return False
    return isinstance(item[answer_key], Mapping) or any(key in item for key in bookkeeping)


def _label_studio_path(table: Table, purpose: Purpose) -> str | None:
    """A task has a list of annotations and one of predictions, each with a result for every field of the form."""
    roots = ["predictions", "annotations"] if purpose == "predictions" else ["annotations"]
    for root in filter(table.columns.__contains__, roots):
        fields = _text_fields(table.sample(root))
        paths = {
            f"{root}[?!was_cancelled].result[] | [?from_name=='{field}'].value.text[]": example
            for field, example in fields.items()
        }
        if len(paths) > 1:
            choices = [f'"{path}", such as {example!r:.80}' for path, example in paths.items()]
            flag = caption_flag(purpose)
            raise DataError(
                f"{table.source} has several fields of text:{bulleted(choices)}\nSay which with {option(flag, 'PATH')}."
            )
        if paths:
            return next(iter(paths))
    return None


def _text_fields(cells: list[Any]) -> dict[str, Any]:
    """The names of the form's text areas, each with one of its values."""
    fields: dict[str, Any] = {}
    for cell in cells:
        for annotation in _records_in(cell):
            for result in _records_in(annotation.get("result")):
                if result.get("type") == "textarea" and isinstance(result.get("value"), Mapping):
                    fields.setdefault(str(result.get("from_name")), result["value"].get("text"))
    return fields


def _records_in(value: Any) -> list[Mapping[Any, Any]]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []


def _photo_field(table: Table) -> str | None:
    if "request.contents" in table.columns:
        return _PHOTO_OF_A_REQUEST
    in_the_task = [name for name in table.columns if name.startswith("data.")]
    return next((name for name in in_the_task if mentions_an_image(str(table.sample(name)[:1]))), None)
