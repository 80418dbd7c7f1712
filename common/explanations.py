"""The messages with which a reward explains a score: what a caption gets wrong, and what it leaves out."""

from typing import Self

from pydantic import Field

from capcritic.common.message_base import Message


class Excerpt(Message):
    """A word or sentence of a caption, and how well the references or the photo support it."""

    text: str
    start: int
    """The offset of the excerpt's first character in the explanation's `caption`."""
    end: int
    """The offset just past the excerpt's last character in the explanation's `caption`."""
    support: float
    """The strength of the support, from 0 to 1."""

    @classmethod
    def from_span(cls, caption: str, span: tuple[int, int], support: float) -> Self:
        """Returns the excerpt for a `(start, end)` span of a caption."""
        start, end = span
        return cls(text=caption[start:end], start=start, end=end, support=float(support))


class Explanation(Message):
    """The parts of a caption that a reward found unsupported, and the parts of the references that it lacks."""

    caption: str
    """The caption as it was scored, without reasoning, tags and Markdown."""
    unsupported_words: list[Excerpt] = Field(default=[])
    """The words of the caption that have little support."""
    unsupported_sentences: list[Excerpt] = Field(default=[])
    """The sentences of the caption that have little support."""
    missing_words: list[str] = Field(default=[])
    """The words of the references that the caption lacks, with the most heavily weighted first."""
    missing_sentences: list[str] = Field(default=[])
    """The sentences of the references that the caption does not cover."""
