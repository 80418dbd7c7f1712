"""Parses the conditions of `--where`, which select the rows to read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from capcritic.common.errors import SettingError

Where = str | Iterable[str] | Mapping[str, Any]
ANY_VALUE = "*"

# The field may be a path, whose brackets may hold an equals sign of their own.
_CONDITION = re.compile(
    r"\s*+(?:(?P<side>predictions|references):)?(?P<field>(?:\[[^\]]*+\]|[^=!\[])++)(?P<operator>!=|==?)(?P<value>.*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Condition:
    """One condition, such as `lang=en` or `predictions:model!=blip`."""

    field: str
    """A column's name, or a path."""
    value: str
    excludes: bool = False
    """Whether the operator is `!=`."""
    side: str | None = None
    """Either "predictions" or "references", or None if the condition applies to every file that has the field."""
    is_required: bool = True
    """Whether it is an error if no file has the field."""

    def applies_to(self, purpose: str) -> bool:
        """Returns whether the condition applies to data that is read for this purpose."""
        side = "predictions" if purpose == "predictions" else "references"
        return self.side in (None, side)

    def __str__(self) -> str:
        side = f"{self.side}:" if self.side else ""
        operator = "!=" if self.excludes else "="
        return f"{side}{self.field}{operator}{self.value}"


def parse_conditions(where: Where | None) -> tuple[Condition, ...]:
    """Parses "lang=en", a list of such texts, or a dict such as `{"lang": "en"}` or `{"lang": ["en", "de"]}`."""
    if where is None:
        return ()
    if isinstance(where, str) or not isinstance(where, Iterable):
        return (_parse_condition(where),)
    if not isinstance(where, Mapping):
        return tuple(_parse_condition(text) for text in where)

    conditions = []
    for field, wanted in where.items():
        values = wanted if isinstance(wanted, list | tuple | set) else [wanted]
        for value in values:
            value_text = "" if value is None else value
            conditions.append(_parse_condition(f"{field}={value_text}"))
    return tuple(conditions)


def _parse_condition(text: object) -> Condition:
    match = _CONDITION.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise SettingError(f"--where takes NAME=VALUE or NAME!=VALUE, such as lang=en, and not {text!r:.80}.")
    return Condition(
        field=match["field"].strip(),
        value=match["value"].strip(),
        excludes=match["operator"] == "!=",
        side=match["side"],
    )
