"""Which columns hold the predictions, and which the references. A guess is made only where there is one reading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from capcritic.common.errors import DataError, bulleted, listed, suggest
from capcritic.common.readers.cells import captions_in, references_in
from capcritic.common.readers.names import Hint, is_nested, last_part, names_ids, plain, text_name
from capcritic.common.readers.options import Reading, caption_flag, option
from capcritic.common.readers.paths import advice_on_paths
from capcritic.common.readers.prose import ends_a_sentence, is_a_prompt, is_a_sentence, is_short, share, word_count
from capcritic.common.readers.rows import Purpose, is_a_file_name
from capcritic.common.readers.table import KEY, Table, as_one_column

_FORM = 'A record is like {"image": "a.jpg", "captions": ["a dog runs"]} or {"image_id": 42, "caption": "a dog runs"}.'


@dataclass(frozen=True)
class _Column:
    name: str
    hint: Hint
    exact: bool
    texts: list[str]
    """Of a sample."""
    several: bool
    """Its cells hold more than one caption."""

    @property
    def holds_captions(self) -> bool:
        """A name that leaves no doubt is believed, since a model may write anything, or nothing."""
        if self.hint is Hint.NO_CAPTION:
            return False
        stem = text_name(self.name).stem
        if self.exact and (self.hint is Hint.PREDICTION or stem in ("caption", "captions")):
            return True
        if (self.exact and self.hint in (Hint.REFERENCE, Hint.OUTPUT)) or (stem.endswith("_caption") and self.texts):
            fewest = 1 if self.exact else 2  # `has_caption` holds "yes".
            return share(self.texts, lambda text: is_a_file_name(text) or word_count(text) < fewest) <= 0.5
        constant = self.hint is Hint.UNKNOWN and len(self.texts) > 2 and len(set(self.texts)) == 1
        return share(self.texts, is_a_sentence) >= 0.5 and share(self.texts, is_a_prompt) < 0.8 and not constant

    @property
    def holds_labels(self) -> bool:
        """Whether its values are single words, or a few short texts that repeat."""
        if self.several or not self.texts or not all(map(is_short, self.texts)):
            return False
        if share(self.texts, ends_a_sentence) > 0.5:  # "A photo." is a poor caption, and no label.
            return False
        return share(self.texts, lambda text: word_count(text) <= 1) >= 0.9 or 2 * len({*self.texts}) <= len(self.texts)

    @property
    def is_constant(self) -> bool:
        return len(self.texts) > 1 and len(set(self.texts)) == 1

    @property
    def names_a_model(self) -> bool:
        """`generation_model` has only known words, and may hold the model's name as well as its captions."""
        return last_part(self.name).rpartition("_")[2] == "model"


_Test = Callable[[_Column], bool]


def _hinted(*hints: Hint) -> _Test:
    return lambda column: column.hint in hints


def _plainly_captions(column: _Column) -> bool:
    return column.hint is Hint.CAPTION and column.exact


def _is_a_generators_prompt(column: _Column) -> bool:
    """The data sets of image generators call their captions prompts."""
    return plain(column.name) == "prompt" and len(set(column.texts)) > len(column.texts) / 2


# The first test that any column passes gives the candidates.
_FOR_PREDICTIONS: list[_Test] = [
    _hinted(Hint.PREDICTION),
    _hinted(Hint.OUTPUT),
    lambda column: column.hint is Hint.CAPTION and not column.several,
    lambda column: column.hint is Hint.UNKNOWN and not column.several,
    _hinted(Hint.CAPTION, Hint.UNKNOWN),
]


def caption_columns(table: Table, purpose: Purpose, reading: Reading) -> list[str]:
    """For a table that holds one side alone."""
    if purpose == "predictions":
        return _predictions(table, reading, taken=[])
    return _references(table, reading, taken=[], any_text=purpose == "training")


def both_columns(table: Table, reading: Reading, others: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """Those of the predictions and those of the references, in a table that is given as both.

    `others` hold the predictions of other systems.
    """
    if len(table.columns) == 1 or not table.named:
        raise _one_for_both(table, [name for name in table.columns if not names_ids(name)])
    named_references = _named_references(table, reading)
    predictions = _predictions(table, reading, taken=named_references)
    references = _references(table, reading, taken=[*predictions, *others])
    if not {*predictions, *others}.isdisjoint(references):
        raise _one_for_both(table, predictions)
    columns = {column.name: column for column in _text_columns(table)}
    first, second = columns.get(predictions[0]), columns.get(references[0])
    if first and second and not (reading.prediction_column or named_references):
        evidence = first.hint in (Hint.PREDICTION, Hint.OUTPUT) or second.hint in (Hint.REFERENCE, Hint.TARGET)
        if not (evidence or second.several):
            raise _choice(table, [*predictions, *references], "predictions", "prediction-column")
    return predictions, references


def other_text_columns(table: Table, taken: Sequence[str]) -> list[str]:
    """Those that might have been the predictions."""
    possible = _hinted(Hint.PREDICTION, Hint.OUTPUT, Hint.CAPTION, Hint.UNKNOWN)
    columns = [column for column in _text_columns(table, taken) if possible(column) and not column.several]
    return [column.name for column in columns if column.hint is not Hint.UNKNOWN or column.holds_captions]


def require_one_of(table: Table, names: Sequence[str], purpose: Purpose) -> None:
    """Refuses columns of equal standing, unless they hold the same captions or no record has two of them."""
    what = "predictions" if purpose == "predictions" else "references"
    _the_one(table, [[name] for name in names], what, caption_flag(purpose))


def shown(table: Table, names: Sequence[str]) -> str:
    """Columns with a value of each, as a list for a message."""
    return bulleted([f"{name!r:.60}, such as {next(iter(table.sample(name)), '')!r:.80}" for name in names])


def require_column(table: Table, name: str, flag: str) -> str:
    if found := table.find(name):
        return found
    paths = advice_on_paths(_first_cells(table), flag) if flag in ("prediction-column", "reference-column") else ""
    raise DataError(
        f"{table.source} has no column {name!r:.80}, which --{flag} names. {suggest(name, table.columns)}" + paths
    )


def _first_cells(table: Table) -> dict[str, object]:
    return {name: next(iter(table.sample(name)), None) for name in table.columns}


def _predictions(table: Table, reading: Reading, taken: Sequence[str]) -> list[str]:
    if reading.prediction_column and table.named:
        return [require_column(table, reading.prediction_column, "prediction-column")]
    columns = _text_columns(table, [*taken, *filter(None, map(table.find, reading.id_columns))])
    columns = _without_labels(columns, _FOR_PREDICTIONS)
    candidates = _candidates(columns, _FOR_PREDICTIONS) or _last_resort(table, columns, _FOR_PREDICTIONS)
    return _the_one(table, [[column.name] for column in candidates], "predictions", "prediction-column")


def _references(table: Table, reading: Reading, taken: Sequence[str], any_text: bool = False) -> list[str]:
    if named := _named_references(table, reading):
        return named
    columns = _text_columns(table, [*taken, *filter(None, map(table.find, reading.id_columns))])
    likely = [column for column in columns if column.holds_captions]
    has_plain_name = any(map(_plainly_captions, likely))
    tests: list[_Test] = [
        _hinted(Hint.REFERENCE),
        lambda column: _plainly_captions(column) and column.several,
        # Beside a model's captions, `original_caption` is the truth and `large_caption` another model's.
        lambda column: column.hint is Hint.TARGET and bool(taken) and not has_plain_name,
        lambda column: (
            column.hint is Hint.TARGET
            or (column.hint is Hint.CAPTION and (column.exact or column.several or not has_plain_name))
        ),
        _hinted(Hint.UNKNOWN, *([] if taken else [Hint.OUTPUT])),
        lambda column: any_text and column.hint is Hint.PREDICTION,
    ]
    if reading.version >= 2:
        columns = _without_labels(columns, tests)
        candidates = _candidates(columns, tests)
    else:
        candidates = _first_passing(likely, tests)
    candidates = candidates or _last_resort(table, columns, [*tests, _is_a_generators_prompt])
    if taken and not candidates and not any(column.texts and column.holds_captions for column in columns):
        raise _one_for_both(table, taken)
    groups: dict[str, list[_Column]] = {}
    for column in candidates:
        stem = text_name(column.name).stem
        if column.hint is Hint.UNKNOWN and stem:  # `blip` and `blip2` are two models, not two references.
            groups[column.name] = [column]
        else:
            numbered = (each for each in (columns if stem else likely) if text_name(each.name).stem == stem)
            groups.setdefault(stem, list(numbered))
    names = [[column.name for column in group] for group in groups.values()]
    return _the_one(table, names, "references", "reference-column")


def _named_references(table: Table, reading: Reading) -> list[str]:
    """`caption` stands for `caption_1`, `caption_2` and so on where there is no column of that very name."""
    names: list[str] = []
    for name in reading.reference_columns if table.named else ():
        numbered = [] if table.find(name) else [own for own in table.columns if text_name(own).stem == plain(name)]
        names += numbered or [require_column(table, name, "reference-column")]
    return list(dict.fromkeys(names))


def _text_columns(table: Table, taken: Sequence[str] = ()) -> list[_Column]:
    columns = []
    for name in table.columns:
        hint, exact, _ = text_name(name)
        if name in taken or name == KEY or (names_ids(name) and not exact and plain(name)):
            continue
        try:
            cells = [[text for text in references_in(cell) if text.strip()] for cell in table.sample(name)]
        except DataError:
            # Reading it will name the cell that is at fault, unless it plainly holds numbers.
            if not exact or all(isinstance(cell, int | float) for cell in table.sample(name)):
                continue
            cells = [[str(cell)] for cell in table.sample(name)]
        several = sum(len(cell) > 1 for cell in cells) > len(cells) / 2
        columns.append(_Column(name, hint, exact, [text for cell in cells for text in cell[:3]], several))
    return columns


def _without_labels(columns: Sequence[_Column], tests: Sequence[_Test]) -> list[_Column]:
    """Leaves out the columns of model names, statuses and the like.

    A model that has collapsed repeats one short caption too, so a column that is plainly named for captions stays,
    unless it is one word throughout and another column has sentences.
    """
    stems_with_sentences = {text_name(column.name).stem for column in _with_sentences(columns, tests)}
    has_a_rival = bool(stems_with_sentences)

    def is_no_caption(column: _Column) -> bool:
        if not column.holds_labels:
            return False
        if column.names_a_model or not column.exact:
            return column.names_a_model or column.is_constant or has_a_rival
        # Beside `caption` with its sentences, `caption_2` would count as a further reference.
        has_a_sibling = text_name(column.name).stem in stems_with_sentences
        return has_a_sibling or (has_a_rival and column.is_constant and word_count(column.texts[0]) <= 1)

    return [column for column in columns if not is_no_caption(column)]


def _with_sentences(columns: Sequence[_Column], tests: Sequence[_Test]) -> list[_Column]:
    captions = [column for column in columns if column.holds_captions and not column.holds_labels]
    return _first_passing([column for column in captions if share(column.texts, is_a_sentence) >= 0.5], tests)


def _candidates(columns: Sequence[_Column], tests: Sequence[_Test]) -> list[_Column]:
    """Where the names point to a column of labels and the values to another, both are candidates."""
    by_name = _first_passing([column for column in columns if column.holds_captions], tests)
    if by_name and all(column.holds_labels for column in by_name):
        return [*by_name, *_with_sentences(columns, tests)]
    return by_name


def _first_passing(columns: Sequence[_Column], tests: Sequence[_Test]) -> list[_Column]:
    for test in tests:
        if passing := [column for column in columns if test(column)]:
            return [column for column in passing if not is_nested(column.name)] or passing
    return []


def _last_resort(table: Table, columns: Sequence[_Column], tests: Sequence[_Test]) -> list[_Column]:
    """Where no column reads as sentences: one with a known name, or with more than a word, or the only other one."""
    columns = [column for column in columns if share(column.texts, is_a_prompt) < 0.8 or not table.named]
    wordy = [column for column in columns if share(column.texts, lambda text: word_count(text) > 1) >= 0.5]
    lettered = [column for column in columns if len(table.columns) <= 2 and share(column.texts, word_count) > 0.5]
    known = [column for column in columns if column.exact]
    return _first_passing(known, tests) or _first_passing(wordy, tests) or _first_passing(lettered, tests)


def _the_one(table: Table, names: list[list[str]], what: str, flag: str) -> list[str]:
    """`names` are the candidates, each a column or a group of numbered columns."""
    if not names:
        raise DataError(
            f"{table.source} has no column that is known to hold {what}, such as 'caption'. It has:"
            f"{shown(table, list(table.columns)) or ' none.'}\n{_FORM} To name a column, give {option(flag)}."
            + advice_on_paths(_first_cells(table), flag)
        )
    filled = [group for group in names if any(map(table.sample, group))] or names
    flat = [name for group in filled for name in group]
    if len(filled) == 1 or as_one_column([table.columns[name] for name in flat]):
        return flat
    if all(len(group) == 1 and _reads_alike(table, group[0], flat[0]) for group in filled[1:]):
        return filled[0]
    raise _choice(table, flat, what, flag)


def _reads_alike(table: Table, first: str, second: str) -> bool:
    def read(cell: object) -> list[str]:
        return [text.strip() for text in references_in(captions_in(cell, last_turn=True))]

    try:
        return all(
            a == b or read(a) == read(b) for a, b in zip(table.columns[first], table.columns[second], strict=True)
        )
    except (DataError, ValueError):
        return False


def _choice(table: Table, names: Sequence[str], what: str, flag: str) -> DataError:
    also = ", once for each column that does" if what == "references" else ""
    return DataError(
        f"{table.source} has several columns that could hold the {what}:{shown(table, names)}\n"
        f"Say which with {option(flag)}{also}."
    )


def _one_for_both(table: Table, names: Sequence[str]) -> DataError:
    return DataError(
        f"{table.source} is given as both the predictions and the references, and {listed(names)} cannot be both. "
        f"It has:{shown(table, list(table.columns))}\nGive the references in another file, or name two columns with "
        f"{option('prediction-column')} and {option('reference-column')}."
    )
