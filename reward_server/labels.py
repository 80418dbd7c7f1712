"""The label of a caption, which says what the caption is scored against."""

from dataclasses import dataclass
from typing import Any, Self

from capcritic.common.errors import DataError, RequestError
from capcritic.common.messages import ScoreItem, build_message
from capcritic.common.photos import Photo
from capcritic.common.readers.cells import parse_references
from capcritic.common.readers.keys import validate_image_id
from capcritic.common.readers.options import ReadOptions
from capcritic.reward_server.scorer_arguments import to_python


@dataclass(frozen=True)
class Label:
    """What a caption is scored against: an image of the reference set, or references or a photo that came with it."""

    image_id: str = ""
    references: tuple[str, ...] | None = None
    photo: Photo | None = None

    @classmethod
    def from_row(cls, image_id: Any, references: Any, reading: ReadOptions, photo: Photo | None = None) -> Self | None:
        """Builds a label from the values in one row of the user's data.

        Returns None if the row has no id, no references and no photo, as a row that belongs to another task does.
        """
        try:
            valid_id = validate_image_id(to_python(image_id))
            texts = parse_references(to_python(references), reading.reference_separator)
            nonblank_texts = [text for text in texts if text.strip()]
        except DataError as error:
            raise RequestError(f"In a label, {error}") from None

        if valid_id is None and not nonblank_texts and photo is None:
            return None
        id_text = "" if valid_id is None else str(valid_id)
        return cls(id_text, tuple(nonblank_texts) or None, photo)

    def to_score_item(self, **fields: Any) -> ScoreItem:
        """Returns a request item with this label. `fields` are the item's other fields, such as `captions`."""
        references = None if self.references is None else list(self.references)
        return build_message(ScoreItem, image_id=self.image_id, references=references, image=self.photo, **fields)
