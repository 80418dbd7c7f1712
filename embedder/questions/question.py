"""A question for a judge."""

from dataclasses import dataclass

from capcritic.common.photos import Photo

YES_OR_NO = ("Yes", "No")


@dataclass(frozen=True, slots=True)
class Question:
    """A question with a few allowed answers. A judge returns the probability of each, and they add up to 1.

    The judge is shown the photo, then `context` and then `text`.
    """

    text: str
    answers: tuple[str, ...]
    """The allowed answers. Each is one short word, letter or digit, so that one token tells them apart."""
    photo: Photo | None = None
    context: str = ""
    """Text that many questions start with. A local judge reads it, and the photo, once for all of them."""

    @property
    def prefix_key(self) -> str:
        """A key that is equal for questions with the same photo and context."""
        photo_digest = self.photo.digest if self.photo else ""
        return f"{photo_digest} {self.context}"

    @property
    def key(self) -> str:
        """A key that is equal only for equal questions, wherever the photo's file is."""
        return repr((self.prefix_key, self.text, self.answers))
