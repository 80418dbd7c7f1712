"""Reads the multiple-choice questions in a cell of the data, in the shapes that data sets store them."""

import ast
import json
import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from capcritic.common.errors import DataError

MAX_QUESTIONS = 1000
MAX_OPTIONS = 15
_MAX_CELL_CHARACTERS = 1_000_000
_OPTION_FIELDS = ("options", "choices")
_ANSWER_FIELDS = ("answer", "correct_answer", "label")
# An option on a line of its own, such as "B. two", "(B) two" or "- B) two".
_LETTERED_OPTION = re.compile(r"[ \t-]*\(?([A-Z])[.):] +(\S.*)")
_SHAPE = 'A question is a record such as {"question": "What runs?", "options": ["a dog", "a cat"], "answer": "a dog"}.'


class MultipleChoice(NamedTuple):
    """One question about a photo."""

    question: str
    options: tuple[str, ...]
    right_option: int


def parse_questions(cell: Any) -> list[MultipleChoice]:
    """Returns the questions in a cell. Raises `DataError` if there are none, or if a right answer is not certain."""
    if isinstance(cell, str):
        cell = _parse_text(cell)
    if isinstance(cell, dict):
        cell = _columns_as_records(cell)
    if not isinstance(cell, list | tuple) or not 0 < len(cell) <= MAX_QUESTIONS:
        raise DataError(f"it must be a list of 1 to {MAX_QUESTIONS:,} questions, and is {cell!r:.80}. {_SHAPE}")
    return [_parse_question(record) for record in cell]


def _parse_text(text: str) -> Any:
    """Returns the value that a cell of a CSV file spells, as JSON or as Python prints it."""
    if len(text) > _MAX_CELL_CHARACTERS:
        raise DataError(f"it is longer than the limit of {_MAX_CELL_CHARACTERS:,} characters.")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def _columns_as_records(cell: dict[str, Any]) -> list[Any]:
    """Returns one record as a list of one. `datasets` stores a list of records as a record of lists."""
    if all(isinstance(values, list) for values in cell.values()) and len(set(map(len, cell.values()))) == 1:
        return [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
    return [cell]


def _parse_question(record: Any) -> MultipleChoice:
    if isinstance(record, list | tuple) and len(record) == 2:  # CapRL stores a question and its answer as a pair.
        record = {"question": record[0], "answer": record[1]}
    fields = {str(name).strip().lower(): value for name, value in record.items()} if isinstance(record, dict) else {}

    question = fields.get("question")
    options = next((fields[name] for name in _OPTION_FIELDS if fields.get(name)), None)
    answer = next((fields[name] for name in _ANSWER_FIELDS if fields.get(name) is not None), None)
    if not isinstance(question, str) or answer is None:
        raise DataError(f"{record!r:.80} lacks its question or its answer. {_SHAPE}")

    if options is None:
        question, options = _split_off_options(question)
    option_by_letter = _options_by_letter(options)
    if not 2 <= len(option_by_letter) <= MAX_OPTIONS:
        raise DataError(f"{question!r:.80} must have 2 to {MAX_OPTIONS} options. {_SHAPE}")
    right_option = _find_right_option(answer, option_by_letter, question)
    return MultipleChoice(question.strip(), tuple(option_by_letter.values()), right_option)


def _split_off_options(text: str) -> tuple[str, list[str]]:
    """Separates a question from the lettered options on the lines below it."""
    lines = text.splitlines()
    options = [line for line in lines[1:] if _LETTERED_OPTION.fullmatch(line)]
    return "\n".join(line for line in lines if line not in options), options


def _options_by_letter(options: Any) -> dict[str, str]:
    """Returns the options' texts without any letters of their own, since the options will be shuffled."""
    if isinstance(options, dict):
        return {str(letter).strip().upper(): str(text) for letter, text in options.items() if text is not None}
    if not isinstance(options, list | tuple):
        return {}

    texts = [str(option).strip() for option in options]
    lettered = [match for text in texts if (match := _LETTERED_OPTION.fullmatch(text))]
    if "".join(match[1] for match in lettered) == ascii_uppercase[: len(texts)]:
        texts = [match[2] for match in lettered]
    return dict(zip(ascii_uppercase, texts, strict=False))


def _find_right_option(answer: Any, option_by_letter: dict[str, str], question: str) -> int:
    """Returns the position of the option that the answer names: by its text, by its letter, or by its index from 0."""
    spelling = str(answer).strip().lower()
    readings = set()
    for position, (letter, text) in enumerate(option_by_letter.items()):
        is_its_text = spelling == text.strip().lower()
        is_its_letter = re.fullmatch(rf"\(?{re.escape(letter.lower())}(?:[.):].*)?", spelling) is not None
        is_its_index = type(answer) is int and answer == position
        if is_its_text or is_its_letter or is_its_index:
            readings.add(position)

    subject = f"the answer {answer!r:.80} to {question!r:.80}"
    if not readings:
        raise DataError(f"{subject} is none of its options. Give the option's text, its letter, or its index from 0.")
    if len(readings) > 1:
        raise DataError(f"{subject} fits several of its options. Give the right option's letter, as in '(B)'.")
    return readings.pop()
