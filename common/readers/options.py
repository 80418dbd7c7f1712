"""What a user can say about how captions are read, where the data alone leaves a choice."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypedDict, Unpack

from capcritic.common.completions.setting import TAGS, Extract, extract_setting
from capcritic.common.errors import SettingError, suggest
from capcritic.common.readers.conditions import Condition, Where, conditions_of

# Raised whenever the same file and options would give other captions. A run goes on with the version that it began on.
READING_VERSION = 2


class ReadingKeywords(TypedDict, total=False):
    """The options as Python's functions take them. docs/data.md says what each does."""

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
class Reading:
    id_columns: tuple[str, ...] = ()
    """Each file takes the first that it has."""
    photo_column: str | None = None
    prediction_column: str | None = None
    reference_columns: tuple[str, ...] = ()
    reference_separator: str | None = None
    """Empty for "none": every cell is taken as it is, however it looks."""
    encoding: str | None = None
    """NAME for every text file, or FILE=NAME for one file or folder."""
    extract: Extract = True
    where: tuple[Condition, ...] = ()
    line_ids: bool | None = None
    """Whether the numbers at the start of lines are ids. With None, the lines themselves say."""
    version: int = READING_VERSION
    kept_columns: tuple[str, ...] = ()
    """The columns or paths that rewards ask for, whose values go to `Row.columns`. Code sets this, and users do not."""

    @classmethod
    def of(cls, **given: Unpack[ReadingKeywords]) -> Self:
        if unknown := sorted(given.keys() - ReadingKeywords.__optional_keys__):
            raise SettingError(
                f"There is no option '{unknown[0]}'. {suggest(unknown[0], ReadingKeywords.__optional_keys__)}"
            )
        return cls(
            _names(given.get("id_column")),
            next(iter(_names(given.get("photo_column"))), None),
            next(iter(_names(given.get("prediction_column"))), None),
            _names(given.get("reference_column")),
            _separator(given.get("reference_separator")),
            _encoding(given.get("encoding")),
            extract_setting(given.get("extract", True)),
            conditions_of(given.get("where")),
            _switch(given.get("line_ids"), "line_ids"),
        )

    def at_version(self, version: int) -> Self:
        """The reading of a run that began on that version, whose data must stay what it was."""
        if version >= READING_VERSION:
            return self
        return replace(self, version=version, line_ids=True, extract=self.extract and TAGS)

    def for_another_file(self) -> Self:
        """Returns the reading for a file beside the main ones, which may lack the fields that choose their rows."""
        return replace(self, where=tuple(replace(condition, is_required=False) for condition in self.where))

    @property
    def named_columns(self) -> tuple[str, ...]:
        return (*self.id_columns, *filter(None, [self.photo_column, self.prediction_column]), *self.reference_columns)

    def names_captions(self, purpose: str) -> bool:
        """Whether the user has said where this side's captions are."""
        return bool(self.prediction_column if purpose == "predictions" else self.reference_columns)

    def encoding_of(self, path: Path) -> str | None:
        file, _, name = (self.encoding or "").rpartition("=")
        return name or None if not file or path.resolve().is_relative_to(Path(file).resolve()) else None


GUESSED = Reading()


def option(flag: str, value: str = "NAME") -> str:
    """How a message names an option, for both the command line and Python."""
    return f"--{flag} {value} ({flag.replace('-', '_')}= in Python)"


def caption_flag(purpose: str) -> str:
    """The option that names the column of this side's captions."""
    return "prediction-column" if purpose == "predictions" else "reference-column"


def _names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    return tuple(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else (str(given),)


def _switch(given: object, name: str) -> bool | None:
    if given is not None and not isinstance(given, bool):
        raise SettingError(f"{name} is True or False, not {given!r:.80}.")
    return given


def _separator(given: str | None) -> str | None:
    if given is None:
        return None
    return "" if given.lower() == "none" else given.replace("\\n", "\n").replace("\\t", "\t")


def _encoding(given: str | None) -> str | None:
    if not given:
        return None
    file, equals, name = given.rpartition("=")
    try:
        b"a".decode(name, "ignore")  # Refuses codecs such as zip too, which do not give text.
    except (LookupError, ValueError):
        raise SettingError(f"There is no text encoding {name!r:.80}. Usual ones: cp1252, gbk, shift_jis.") from None
    if file and not Path(file).exists():
        raise SettingError(f"--encoding names {file}, which does not exist.")
    return f"{file}{equals}{codecs.lookup(name).name}"
