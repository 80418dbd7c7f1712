"""The result of one step of extracting a caption from a completion."""

from typing import NamedTuple, Self


class Cut(NamedTuple):
    """A text, divided into the part that is kept and the parts that are removed."""

    inside: str
    """The kept text, which holds the caption."""
    outside: str = ""
    """The removed text that was around it."""
    reasoning: str = ""
    """Any removed reasoning that was part of the wrapper itself, such as a JSON member named "reasoning"."""

    @classmethod
    def from_span(cls, text: str, start: int, end: int) -> Self:
        """Returns the cut that keeps `text[start:end]`."""
        return cls(text[start:end], f"{text[:start]} {text[end:]}")
