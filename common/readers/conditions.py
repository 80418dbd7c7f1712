"""The conditions of `--where`, which choose the rows to read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from capcritic.common.errors import SettingError

Where = str | Iterable[str] | Mapping[str, Any]
ANY_VALUE = "*"

# A path's brackets may hold an equals sign of their own.
_CONDITION = re.compile(
    r"\s*+(?:(?P<side>predictions|references):)?(?P<field>(?:\[[^\]]*+\]|[^=!\[])++)(?P<operator>!=|==?)(?P<value>.*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Condition:
    field: str
    """A column's name, or a path."""
    value: str
    excludes: bool = False
    side: str | None = None
    """Either "predictions" or "references". With None, it applies to every file that has the field."""
    is_required: bool = True
    """Whether it is a mistake if no file has the field."""

    def applies_to(self, purpose: str) -> bool:
        return self.side is None or (self.side == "predictions") == (purpose == "predictions")

    def __str__(self) -> str:
        side = f"{self.side}:" if self.side else ""
        return f"{side}{self.field}{'!=' if self.excludes else '='}{self.value}"


def conditions_of(where: Where | None) -> tuple[Condition, ...]:
    """Takes "lang=en", a list of such texts, or a dict such as `{"lang": "en"}` or `{"lang": ["en", "de"]}`."""
    if where is None:
        return ()
    if isinstance(where, str) or not isinstance(where, Iterable):
        return (_parsed(where),)
    if not isinstance(where, Mapping):
        return tuple(map(_parsed, where))
    conditions = []
    for field, wanted in where.items():
        values = wanted if isinstance(wanted, list | tuple | set) else [wanted]
        conditions += [_parsed(f"{field}={'' if value is None else value}") for value in values]
    return tuple(conditions)


def _parsed(text: object) -> Condition:
    parts = _CONDITION.fullmatch(text) if isinstance(text, str) else None
    if parts is None:
        raise SettingError(f"--where takes NAME=VALUE or NAME!=VALUE, such as lang=en, and not {text!r:.80}.")
    return Condition(parts["field"].strip(), parts["value"].strip(), parts["operator"] == "!=", parts["side"])
