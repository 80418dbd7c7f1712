"""Chooses the columns that hold the predictions and the references.

A column is guessed only where the names and the values leave one sensible choice. Otherwise the error lists the
candidates and names the option that chooses among them.
"""

from collections.abc import Callable, Sequence

from capcritic.common.errors import DataError, format_indented_list, format_name_list, suggest
from capcritic.common.readers.cells import parse_captions, parse_references
from capcritic.common.readers.names import NameHint, classify_name, is_id_name, is_nested, normalize_column_name
from capcritic.common.readers.options import ReadOptions, caption_flag, format_option
from capcritic.common.readers.paths import suggest_paths
from capcritic.common.readers.prose import fraction_passing, is_prompt, is_sentence, word_count
from capcritic.common.readers.rows import Purpose
from capcritic.common.readers.table import Table, coalesce_columns
from capcritic.common.readers.text_columns import TextColumn, find_text_columns

_RECORD_EXAMPLE = (
    'A record is like {"image": "a.jpg", "captions": ["a dog runs"]} or {"image_id": 42, "caption": "a dog runs"}.'
)

_Rule = Callable[[TextColumn], bool]
"""A test of whether a column suits a role.

Rules are tried in order. The first rule that any column passes decides, and the columns that pass it are the
candidates.
"""

_PREDICTION_RULES: list[_Rule] = [
    lambda column: column.hint is NameHint.PREDICTION,
    lambda column: column.hint is NameHint.OUTPUT,
    lambda column: column.hint is NameHint.CAPTION and not column.holds_lists,
    lambda column: column.hint is NameHint.UNKNOWN and not column.holds_lists,
    lambda column: column.hint in (NameHint.CAPTION, NameHint.UNKNOWN),
]


def choose_caption_columns(table: Table, purpose: Purpose, reading: ReadOptions) -> list[str]:
    """Returns the caption columns of a table that is read only for predictions, or only for references."""
    if purpose == "predictions":
        return _choose_prediction_columns(table, reading, taken=[])
    return _choose_reference_columns(table, reading, taken=[], for_training=purpose == "training")


def choose_prediction_and_reference_columns(
    table: Table, reading: ReadOptions, others: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """Returns the prediction columns and the reference columns of a table that holds both sides.

    `others` are the columns that hold the predictions of other systems.
    """
    if len(table.columns) == 1 or not table.has_column_names:
        raise _same_column_error(table, [name for name in table.columns if not is_id_name(name)])

    named_references = _find_named_reference_columns(table, reading)
    predictions = _choose_prediction_columns(table, reading, taken=named_references)
    references = _choose_reference_columns(table, reading, taken=[*predictions, *others])
    if not {*predictions, *others}.isdisjoint(references):
        raise _same_column_error(table, predictions)

    user_named_a_side = bool(reading.prediction_column or named_references)
    if not user_named_a_side and _could_be_swapped(table, predictions[0], references[0]):
        raise _ambiguous_columns_error(table, [*predictions, *references], "predictions")
    return predictions, references


def possible_prediction_columns(table: Table, taken: Sequence[str]) -> list[str]:
    """Returns the columns, apart from those in `taken`, that could hold predictions."""
    names = []
    for column in find_text_columns(table, taken):
        has_fitting_name = column.hint in (NameHint.PREDICTION, NameHint.OUTPUT, NameHint.CAPTION)
        if not column.holds_lists and (has_fitting_name or (column.hint is NameHint.UNKNOWN and column.holds_captions)):
            names.append(column.name)
    return names


def may_have_captions(table: Table, other_columns: Sequence[str]) -> bool:
    """Returns whether any column of text may hold captions, apart from `other_columns` and the fields inside them."""
    other_names = {normalize_column_name(name.partition(".")[0]) for name in other_columns}
    for column in find_text_columns(table):
        if column.hint not in (NameHint.UNKNOWN, NameHint.NO_CAPTION) and "." not in column.name:
            return True
        is_other = normalize_column_name(column.name.partition(".")[0]) in other_names
        if not is_other and column.hint is not NameHint.NO_CAPTION and column.holds_captions:
            return True
    return False


def require_unambiguous(table: Table, names: Sequence[str], purpose: Purpose) -> None:
    """Raises `DataError` if several columns are equally likely to hold the captions.

    It is no error if the columns hold the same captions, or if no record has captions in two of them.
    """
    role = "predictions" if purpose == "predictions" else "references"
    _choose_one_group(table, [[name] for name in names], role)


def format_column_examples(table: Table, names: Sequence[str]) -> str:
    """Returns a bulleted list of these columns for a message, each with an example value."""
    lines = []
    for name in names:
        example = next(iter(table.sample(name)), "")
        lines.append(f"{name!r:.60}, such as {example!r:.80}")
    return format_indented_list(lines)


def require_column(table: Table, name: str, flag: str) -> str:
    """Returns the column that the option `flag` names. Raises `DataError` if the table lacks it."""
    column = table.find(name)
    if column:
        return column

    message = f"{table.source} has no column {name!r:.80}, which --{flag} names. {suggest(name, table.columns)}"
    if flag in ("prediction-column", "reference-column"):
        message += suggest_paths(_example_cells(table), flag)
    raise DataError(message)


def _example_cells(table: Table) -> dict[str, object]:
    return {name: next(iter(table.sample(name)), None) for name in table.columns}


def _could_be_swapped(table: Table, prediction_name: str, reference_name: str) -> bool:
    """Returns whether neither the names nor the values show which of two guessed columns holds the predictions."""
    columns = {column.name: column for column in find_text_columns(table)}
    prediction = columns.get(prediction_name)
    reference = columns.get(reference_name)
    if prediction is None or reference is None:
        return False
    if prediction.hint in (NameHint.PREDICTION, NameHint.OUTPUT):
        return False
    return reference.hint not in (NameHint.REFERENCE, NameHint.TARGET) and not reference.holds_lists


def _available_text_columns(table: Table, reading: ReadOptions, taken: Sequence[str]) -> list[TextColumn]:
    """Returns the text columns that are neither taken by another role nor named as ids by the user."""
    id_columns = [table.find(name) for name in reading.id_columns]
    return find_text_columns(table, [*taken, *(name for name in id_columns if name)])


def _choose_prediction_columns(table: Table, reading: ReadOptions, taken: Sequence[str]) -> list[str]:
    if reading.prediction_column and table.has_column_names:
        return [require_column(table, reading.prediction_column, "prediction-column")]

    columns = _available_text_columns(table, reading, taken)
    columns = _drop_label_columns(columns, _PREDICTION_RULES)
    candidates = _find_candidates(columns, _PREDICTION_RULES)
    if not candidates:
        candidates = _find_fallback_candidates(table, columns, _PREDICTION_RULES)
    return _choose_one_group(table, [[column.name] for column in candidates], "predictions")


def _choose_reference_columns(
    table: Table, reading: ReadOptions, taken: Sequence[str], for_training: bool = False
) -> list[str]:
    named_columns = _find_named_reference_columns(table, reading)
    if named_columns:
        return named_columns

    columns = _available_text_columns(table, reading, taken)
    caption_columns = [column for column in columns if column.holds_captions]
    rules = _reference_rules(caption_columns, has_predictions=bool(taken), for_training=for_training)
    if reading.version >= 2:
        columns = _drop_label_columns(columns, rules)
        candidates = _find_candidates(columns, rules)
    else:
        candidates = _apply_rules(caption_columns, rules)

    if not candidates:
        candidates = _find_fallback_candidates(table, columns, [*rules, _is_image_generator_prompt])
    if taken and not candidates and not any(column.texts and column.holds_captions for column in columns):
        raise _same_column_error(table, taken)
    return _choose_one_group(table, _group_numbered_columns(candidates, columns, caption_columns), "references")


def _reference_rules(caption_columns: Sequence[TextColumn], has_predictions: bool, for_training: bool) -> list[_Rule]:
    """Returns the rules for references. `has_predictions` says whether the same table holds the predictions too."""
    has_exact_caption_name = any(column.has_exact_caption_name for column in caption_columns)

    def is_target_or_caption(column: TextColumn) -> bool:
        if column.hint is NameHint.CAPTION:
            return column.exact or column.holds_lists or not has_exact_caption_name
        return column.hint is NameHint.TARGET

    rules: list[_Rule] = [
        lambda column: column.hint is NameHint.REFERENCE,
        lambda column: column.has_exact_caption_name and column.holds_lists,
    ]
    if has_predictions and not has_exact_caption_name:
        # Beside a model's captions, `original_caption` is the ground truth and `large_caption` is another model's
        # output.
        rules.append(lambda column: column.hint is NameHint.TARGET)
    rules.append(is_target_or_caption)

    last_hints = [NameHint.UNKNOWN] if has_predictions else [NameHint.UNKNOWN, NameHint.OUTPUT]
    rules.append(lambda column: column.hint in last_hints)
    if for_training:
        rules.append(lambda column: column.hint is NameHint.PREDICTION)
    return rules


def _is_image_generator_prompt(column: TextColumn) -> bool:
    """Returns whether the column is named `prompt` and its texts vary as captions do.

    Data sets for image generators call their captions prompts.
    """
    return normalize_column_name(column.name) == "prompt" and len(set(column.texts)) > len(column.texts) / 2


def _group_numbered_columns(
    candidates: Sequence[TextColumn], text_columns: Sequence[TextColumn], caption_columns: Sequence[TextColumn]
) -> list[list[str]]:
    """Returns the candidates as groups, in which `caption_1` is joined by `caption_2` and so on."""
    groups: dict[str, list[str]] = {}
    for candidate in candidates:
        if candidate.hint is NameHint.UNKNOWN and candidate.stem:
            groups[candidate.name] = [candidate.name]  # `blip` and `blip2` are two models, not two references.
        elif candidate.stem:
            groups.setdefault(candidate.stem, _names_with_stem(text_columns, candidate.stem))
        else:
            # A name that is only a number says nothing, so such columns must hold captions, unless none of them does.
            groups.setdefault("", _names_with_stem(caption_columns, "") or _names_with_stem(candidates, ""))
    return list(groups.values())


def _names_with_stem(columns: Sequence[TextColumn], stem: str) -> list[str]:
    return [column.name for column in columns if column.stem == stem]


def _find_named_reference_columns(table: Table, reading: ReadOptions) -> list[str]:
    """Returns the columns that `--reference-column` names.

    `caption` stands for `caption_1`, `caption_2` and so on, if there is no column of exactly that name.
    """
    if not table.has_column_names:
        return []
    columns: list[str] = []
    for name in reading.reference_columns:
        numbered_columns = [
            column for column in table.columns if classify_name(column).stem == normalize_column_name(name)
        ]
        if numbered_columns and not table.find(name):
            columns += numbered_columns
        else:
            columns.append(require_column(table, name, "reference-column"))
    return list(dict.fromkeys(columns))


def _drop_label_columns(columns: Sequence[TextColumn], rules: Sequence[_Rule]) -> list[TextColumn]:
    """Returns the columns without those that hold model names, statuses and the like.

    A model that has collapsed repeats one short caption too. So a column that is clearly named for captions stays,
    unless it is one word throughout and another column has sentences.
    """
    stems_with_sentences = {column.stem for column in _find_sentence_columns(columns, rules)}
    table_has_sentences = bool(stems_with_sentences)

    def is_label_column(column: TextColumn) -> bool:
        if not column.holds_labels:
            return False
        if column.is_named_model:
            return True
        if not column.exact:
            return column.is_constant or table_has_sentences
        if column.stem in stems_with_sentences:
            return True  # Beside `caption` with its sentences, `caption_2` would count as a further reference.
        return table_has_sentences and column.is_constant and word_count(column.texts[0]) <= 1

    return [column for column in columns if not is_label_column(column)]


def _find_sentence_columns(columns: Sequence[TextColumn], rules: Sequence[_Rule]) -> list[TextColumn]:
    caption_columns = [column for column in columns if column.holds_captions and not column.holds_labels]
    return _apply_rules(
        [column for column in caption_columns if fraction_passing(column.texts, is_sentence) >= 0.5], rules
    )


def _find_candidates(columns: Sequence[TextColumn], rules: Sequence[_Rule]) -> list[TextColumn]:
    """Returns the likeliest columns.

    If the names point only to columns of labels, any columns of sentences are candidates too.
    """
    candidates = _apply_rules([column for column in columns if column.holds_captions], rules)
    if candidates and all(column.holds_labels for column in candidates):
        return [*candidates, *_find_sentence_columns(columns, rules)]
    return candidates


def _apply_rules(columns: Sequence[TextColumn], rules: Sequence[_Rule]) -> list[TextColumn]:
    """Returns the columns that pass the earliest rule that any column passes.

    Top-level columns win over nested columns.
    """
    for rule in rules:
        passing = [column for column in columns if rule(column)]
        if passing:
            return [column for column in passing if not is_nested(column.name)] or passing
    return []


def _find_fallback_candidates(table: Table, columns: Sequence[TextColumn], rules: Sequence[_Rule]) -> list[TextColumn]:
    """Returns the candidates in a table in which no column holds sentences.

    The candidates are the columns with a known name. Failing that, they are the columns with several words in a cell,
    and failing that, in a table of at most two columns, the columns with any word.
    """
    if table.has_column_names:
        columns = [column for column in columns if fraction_passing(column.texts, is_prompt) < 0.8]

    candidates = _apply_rules([column for column in columns if column.exact], rules)
    if not candidates:
        with_phrases = [
            column for column in columns if fraction_passing(column.texts, lambda text: word_count(text) > 1) >= 0.5
        ]
        candidates = _apply_rules(with_phrases, rules)
    if not candidates and len(table.columns) <= 2:
        candidates = _apply_rules(
            [column for column in columns if fraction_passing(column.texts, word_count) > 0.5], rules
        )
    return candidates


def _choose_one_group(table: Table, groups: list[list[str]], role: str) -> list[str]:
    """Returns the columns to read for a role, which is "predictions" or "references".

    Each group is one candidate: a column, or some numbered columns. Raises `DataError` if there is no candidate, or if
    the choice between several would matter.
    """
    if not groups:
        flag = caption_flag(role)
        raise DataError(
            f"{table.source} has no column that is known to hold {role}, such as 'caption'. It has:"
            f"{format_column_examples(table, list(table.columns)) or ' none.'}\n{_RECORD_EXAMPLE} To name a column, "
            f"give {format_option(flag)}." + suggest_paths(_example_cells(table), flag)
        )

    groups = [group for group in groups if any(map(table.sample, group))] or groups
    names: list[str] = []
    for group in groups:
        names += group

    if len(groups) == 1 or coalesce_columns([table.columns[name] for name in names]):
        return names
    if all(len(group) == 1 and _hold_same_captions(table, group[0], names[0]) for group in groups[1:]):
        return groups[0]
    raise _ambiguous_columns_error(table, names, role)


def _hold_same_captions(table: Table, first_column: str, second_column: str) -> bool:
    def parse(cell: object) -> list[str]:
        return [text.strip() for text in parse_references(parse_captions(cell, last_turn=True))]

    cell_pairs = zip(table.columns[first_column], table.columns[second_column], strict=True)
    try:
        return all(first == second or parse(first) == parse(second) for first, second in cell_pairs)
    except (DataError, ValueError):
        return False


def _ambiguous_columns_error(table: Table, names: Sequence[str], role: str) -> DataError:
    repeat_advice = ", once for each column that does" if role == "references" else ""
    return DataError(
        f"{table.source} has several columns that could hold the {role}:{format_column_examples(table, names)}\n"
        f"Say which with {format_option(caption_flag(role))}{repeat_advice}."
    )


def _same_column_error(table: Table, names: Sequence[str]) -> DataError:
    return DataError(
        f"{table.source} is given as both the predictions and the references, "
        f"and {format_name_list(names)} cannot be both. "
        f"It has:{format_column_examples(table, list(table.columns))}\nGive the references in another file, "
        "or name two columns with "
        f"{format_option('prediction-column')} and {format_option('reference-column')}."
    )
