"""The result of one step of cutting a completion."""

from typing import NamedTuple, Self


class Cut(NamedTuple):
    inside: str
    """The text that holds the caption."""
    outside: str = ""
    """The text that was around it."""
    reasoning: str = ""
    """Reasoning that the wrapper itself held, such as a JSON member of that name."""

    @classmethod
    def at(cls, text: str, start: int, end: int) -> Self:
        return cls(text[start:end], f"{text[:start]} {text[end:]}")
