"""The options with which a user says how captions are read, where the data alone leaves a choice."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypedDict, Unpack

from capcritic.common.completions.setting import TAGS, Extract, parse_extract_setting
from capcritic.common.errors import SettingError, suggest
from capcritic.common.readers.conditions import Condition, Where, parse_conditions

# Increase this whenever the same file and options would give other captions. A resumed run keeps its first version.
READING_VERSION = 2


class ReadKeywords(TypedDict, total=False):
    """The reading options as keyword arguments of the Python API. docs/data.md says what each does."""

    id_column: str | Iterable[str] | None
    photo_column: str | None
    prediction_column: str | None
    reference_column: str | Iterable[str] | None
    reference_separator: str | None
    encoding: str | None
    extract: Extract
    where: Where | None
    line_ids: bool | None


@dataclass(frozen=True)
class ReadOptions:
    """The validated options for reading captions. Whatever is left unset is guessed from the data."""

    id_columns: tuple[str, ...] = ()
    """The names of id columns. Each file uses the first of these columns that it has."""
    photo_column: str | None = None
    prediction_column: str | None = None
    reference_columns: tuple[str, ...] = ()
    reference_separator: str | None = None
    """The text between references in one cell. The empty string stands for "none": cells are never split."""
    encoding: str | None = None
    """The text encoding: NAME for every text file, or FILE=NAME for one file or folder."""
    extract: Extract = True
    """How a caption is extracted from a model's whole completion."""
    where: tuple[Condition, ...] = ()
    """The conditions that select the rows to read."""
    line_ids: bool | None = None
    """Whether the numbers at the start of lines are ids. None means that this is guessed from the lines."""
    version: int = READING_VERSION
    kept_columns: tuple[str, ...] = ()
    """The columns or paths that rewards ask for, whose values go to `Row.columns`. Code sets this, and users do not."""
    requires_kept_columns: bool = True
    """Whether it is an error if the data lacks a column of `kept_columns`. If False, a missing column is left out."""

    @classmethod
    def from_keywords(cls, **keywords: Unpack[ReadKeywords]) -> Self:
        """Validates a user's keyword arguments. Raises `SettingError` for an unknown name or a bad value."""
        known_names = ReadKeywords.__optional_keys__
        unknown_names = sorted(keywords.keys() - known_names)
        if unknown_names:
            raise SettingError(f"There is no option '{unknown_names[0]}'. {suggest(unknown_names[0], known_names)}")

        return cls(
            id_columns=_parse_names(keywords.get("id_column")),
            photo_column=_parse_one_name(keywords.get("photo_column")),
            prediction_column=_parse_one_name(keywords.get("prediction_column")),
            reference_columns=_parse_names(keywords.get("reference_column")),
            reference_separator=_parse_separator(keywords.get("reference_separator")),
            encoding=_parse_encoding(keywords.get("encoding")),
            extract=parse_extract_setting(keywords.get("extract", True)),
            where=parse_conditions(keywords.get("where")),
            line_ids=_parse_optional_bool(keywords.get("line_ids"), "line_ids"),
        )

    def at_version(self, version: int) -> Self:
        """Returns the options for a run that began with that reading version, so that its data stays the same."""
        if version >= READING_VERSION:
            return self
        return replace(self, version=version, line_ids=True, extract=TAGS if self.extract else self.extract)

    def for_secondary_file(self) -> Self:
        """Returns the options for a secondary file, which may lack the fields that `--where` names."""
        return replace(self, where=tuple(replace(condition, is_required=False) for condition in self.where))

    @property
    def photo_columns(self) -> tuple[str, ...]:
        """The photo column as a tuple, which is empty if the user named none."""
        return (self.photo_column,) if self.photo_column else ()

    @property
    def named_columns(self) -> tuple[str, ...]:
        """Every column to which the user gave a role."""
        prediction_columns = (self.prediction_column,) if self.prediction_column else ()
        return (*self.id_columns, *self.photo_columns, *prediction_columns, *self.reference_columns)

    def has_caption_column(self, purpose: str) -> bool:
        """Returns whether the user named the column of the captions that are read for this purpose."""
        return bool(self.prediction_column if purpose == "predictions" else self.reference_columns)

    def file_encoding(self, path: Path) -> str | None:
        """Returns the encoding that the user named for this file, or None if it is to be detected."""
        scope, _, name = (self.encoding or "").rpartition("=")
        if scope and not path.resolve().is_relative_to(Path(scope).resolve()):
            return None
        return name or None


DEFAULT_READ_OPTIONS = ReadOptions()
"""The default options, with which everything is guessed from the data."""


def format_option(flag: str, value: str = "NAME") -> str:
    """Returns how a message names an option, for both the command line and Python."""
    return f"--{flag} {value} ({flag.replace('-', '_')}= in Python)"


def caption_flag(purpose: str) -> str:
    """Returns the option that names the column of the captions that are read for this purpose."""
    return "prediction-column" if purpose == "predictions" else "reference-column"


def _parse_names(value: str | Iterable[str] | None) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(str(name) for name in value)
    return (str(value),)


def _parse_one_name(value: str | None) -> str | None:
    names = _parse_names(value)
    return names[0] if names else None


def _parse_optional_bool(value: object, name: str) -> bool | None:
    if value is not None and not isinstance(value, bool):
        raise SettingError(f"{name} is True or False, not {value!r:.80}.")
    return value


def _parse_separator(value: str | None) -> str | None:
    if value is None:
        return None
    if value.lower() == "none":
        return ""
    return value.replace("\\n", "\n").replace("\\t", "\t")


def _parse_encoding(value: str | None) -> str | None:
    if not value:
        return None
    file, equals_sign, name = value.rpartition("=")
    try:
        b"a".decode(name, "ignore")  # Unlike a lookup, this also refuses codecs such as zip, which do not give text.
    except (LookupError, ValueError):
        raise SettingError(f"There is no text encoding {name!r:.80}. Usual ones: cp1252, gbk, shift_jis.") from None
    if file and not Path(file).exists():
        raise SettingError(f"--encoding names {file}, which does not exist.")
    return f"{file}{equals_sign}{codecs.lookup(name).name}"
