"""`capcritic caption`: photos in, lines or JSON out."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import capcritic
from capcritic.common.console import as_text, progress, say
from capcritic.common.dataset import Example
from capcritic.common.errors import DataError
from capcritic.common.readers.listing import visible_files
from capcritic.embedder.images.files import images_in, open_image
from capcritic.embedder.images.precomputed import NUMPY_SUFFIXES
from capcritic.learner.data.given_features import GivenFeatures
from capcritic.learner.inference import ImageInput, regions_for, require_fitting_objects
from capcritic.learner.saved_model import find_model, read_card

_as_coco_names_it = re.compile(r"(?i)(?:COCO_(?:train|val|test)\d{4}_)?(0[0-9]{11})(?:\.\w+){1,2}").fullmatch


def caption_photos(
    run: Path, targets: Sequence[Path], objects: Path | None, beam: int | None, as_json: bool, device: str
) -> None:
    """Caption every photo that can be read. The others are named, and are an error at the end."""
    card = read_card(find_model(run))
    require_fitting_objects(card, objects is not None, "--objects")
    feature_size = card.precomputed.get(card.model.sources[0])
    paths = [path for target in targets for path in _expand(target, as_features=feature_size is not None)]
    examples = [Example(path.stem, path, (), None) for path in paths] if objects else []
    given_objects = GivenFeatures(objects, examples, "objects") if objects else None
    captioner = capcritic.load_captioner(run, device=device)
    readable: list[Path] = []
    objects_read: list[ImageInput] = []

    def photos() -> Iterator[ImageInput]:
        with progress("Captioning", len(paths)) as advance:
            for number, path in enumerate(paths):
                try:
                    image = regions_for(path, feature_size) if feature_size else open_image(path)
                    if given_objects:
                        objects_read.append(given_objects.read(examples[number], card.object_size))
                except DataError as error:
                    say(str(error))
                else:
                    readable.append(path)
                    yield image
                advance(1, "")

    def their_objects() -> Iterator[ImageInput]:
        """Each is asked for just after its photo."""
        while objects_read:
            yield objects_read.pop()

    captions = captioner.caption(photos(), beam=beam, objects=their_objects() if objects else None)
    pairs = list(zip(readable, captions, strict=True))
    if as_json:
        rows = [{"image_id": _id_of(path), "image": str(path), "caption": text} for path, text in pairs]
        print(json.dumps(rows, indent=1))
    else:
        for path, text in pairs:
            print(f"{path if str(path).isprintable() else repr(str(path))}\t{as_text(text)}")
    if len(readable) < len(paths):
        raise DataError(f"{len(paths) - len(readable):,} of {len(paths):,} images could not be read.")


def _id_of(path: Path) -> int | str:
    """COCO's server and pycocotools take only its own numbers."""
    coco = _as_coco_names_it(path.name)
    return int(coco[1]) if coco else path.name


def _expand(target: Path, as_features: bool) -> list[Path]:
    if not target.exists():
        raise DataError(f"{target} does not exist.")
    if not target.is_dir():
        return [target]
    paths = (
        [path for path in visible_files(target) if path.suffix.lower() in NUMPY_SUFFIXES]
        if as_features
        else images_in(target)
    )
    if not paths:
        raise DataError(
            f"{target} holds no {'.npy or .npz features, which this model takes' if as_features else 'images'}."
        )
    return paths
