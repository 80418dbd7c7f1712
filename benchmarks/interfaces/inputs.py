"""Makes the inputs of the benchmark: long captions, many references, other scripts and large photos.

The texts are recombined sentences of the long descriptions in ImageInWords and DOCCI. The photos are COCO's, enlarged.
"""

import json
import random
import re
import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

CALLS = 3
"""The number of calls that are timed in each process. The first is cold, and the others are warm."""

_CYRILLIC = str.maketrans(string.ascii_letters, "абцдефгхийклмнопярстувшжыз" * 2)
_FIRST_HAN_CHARACTER = 0x4E00
_HAN_CHARACTERS = 3000
_CAMERA_SIZE = (4000, 3000)


def in_cyrillic(text: str) -> str:
    """Returns English text with each letter replaced by a Cyrillic one."""
    return text.translate(_CYRILLIC)


def in_han(text: str) -> str:
    """Returns English text with each word replaced by two Chinese characters, and no spaces."""
    characters = []
    for word in text.lower().split():
        for number in divmod(zlib.crc32(word.encode()), _HAN_CHARACTERS):
            characters.append(chr(_FIRST_HAN_CHARACTER + number % _HAN_CHARACTERS))
    return "".join(characters)


@dataclass(frozen=True)
class Size:
    """The shape of an input."""

    name: str
    images: int
    """The number of images that have references."""
    references: int
    """The number of references of each image."""
    sentences: int
    """The number of sentences in each caption and each reference. A sentence has about 20 words."""
    images_per_call: int
    captions_per_image: int = 1
    script: Callable[[str], str] = str
    has_photos: bool = False
    enlarges_photos: bool = False


@dataclass(frozen=True)
class Call:
    """The input of one call. The lists have an entry for each caption, and an image's captions are adjacent."""

    image_ids: list[str]
    captions: list[str]
    other_captions: list[str]
    """A second system's captions, for a comparison."""
    photo_files: list[Path]
    predictions_file: Path
    other_predictions_file: Path


@dataclass(frozen=True)
class Inputs:
    """The references and the calls of one row of the table."""

    folder: Path
    references: dict[str, list[str]]
    calls: list[Call]

    @property
    def references_file(self) -> Path:
        """The references as a JSON object of lists, by image id."""
        return self.folder / "references.json"


class InputWriter:
    """Writes inputs of any size from the files in `data`."""

    def __init__(self, data: Path) -> None:
        self._random = random.Random(0)
        self._photo_files = sorted((data / "coco-mini" / "val2017").glob("*.jpg"))
        self._sentences_by_scene = []
        for line in (data / "judgments" / "docci-iiw.jsonl").read_text().splitlines():
            scene = json.loads(line)
            text = " ".join(f"{scene['docci']} {scene['iiw']}".split())
            self._sentences_by_scene.append(re.split(r"(?<=\.) ", text))

    def write(self, size: Size, folder: Path) -> Inputs:
        """Writes the files of an input into a new folder, and returns the input."""
        folder.mkdir()
        references = {}
        for image in range(size.images):
            references[str(image)] = [self._describe(str(image), size) for _ in range(size.references)]

        calls = [self._write_call(size, folder, number) for number in range(CALLS)]
        inputs = Inputs(folder, references, calls)
        inputs.references_file.write_text(json.dumps(references))
        return inputs

    def _write_call(self, size: Size, folder: Path, number: int) -> Call:
        """Returns a call with new captions. Its images are new too, unless every call has all of them."""
        image_ids = []
        photo_files = []
        for offset in range(size.images_per_call):
            image = (number * size.images_per_call + offset) % size.images
            image_ids += [str(image)] * size.captions_per_image
            if size.has_photos:
                photo_files += [self._write_photo(image, size, folder)] * size.captions_per_image

        captions = [self._describe(image_id, size) for image_id in image_ids]
        other_captions = [self._describe(image_id, size) for image_id in image_ids]
        call = Call(
            image_ids=image_ids,
            captions=captions,
            other_captions=other_captions,
            photo_files=photo_files,
            predictions_file=folder / f"predictions-{number}.json",
            other_predictions_file=folder / f"other-predictions-{number}.json",
        )
        call.predictions_file.write_text(json.dumps(dict(zip(image_ids, captions, strict=True))))
        call.other_predictions_file.write_text(json.dumps(dict(zip(image_ids, other_captions, strict=True))))
        return call

    def _describe(self, image_id: str, size: Size) -> str:
        """Returns a description that no cache has seen, since each of its sentences lacks a random word."""
        scene = self._sentences_by_scene[int(image_id) % len(self._sentences_by_scene)]
        sentences = []
        for sentence in self._random.sample(scene, min(size.sentences, len(scene))):
            words = sentence.split()
            if len(words) > 3:
                del words[self._random.randrange(1, len(words) - 1)]
            sentences.append(" ".join(words))
        return size.script(" ".join(sentences))

    def _write_photo(self, image: int, size: Size, folder: Path) -> Path:
        photo = Image.open(self._photo_files[image]).convert("RGB")
        if size.enlarges_photos:
            # An enlarged photo is smoother than a camera's, and would compress too well without some noise.
            noise = Image.effect_noise(_CAMERA_SIZE, 64).convert("RGB")
            photo = Image.blend(photo.resize(_CAMERA_SIZE), noise, 0.04)
        path = folder / f"{image}.jpg"
        photo.save(path, quality=90)
        return path
