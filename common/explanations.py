"""What a reward says that a caption lacks."""

from typing import Self

from pydantic import Field

from capcritic.common.message_base import Message


class Excerpt(Message):
    text: str
    start: int
    end: int
    """In characters of the explanation's `caption`."""
    support: float
    """From 0 to 1."""

    @classmethod
    def of(cls, caption: str, span: tuple[int, int], support: float) -> Self:
        return cls(text=caption[span[0] : span[1]], start=span[0], end=span[1], support=float(support))


class Explanation(Message):
    caption: str
    """As it was scored, without reasoning, tags and Markdown."""
    unsupported_words: list[Excerpt] = Field(default=[])
    unsupported_sentences: list[Excerpt] = Field(default=[])
    missing_words: list[str] = Field(default=[])
    """Of the references, the weightiest first."""
    missing_sentences: list[str] = Field(default=[])
