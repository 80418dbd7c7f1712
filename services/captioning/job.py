"""The work of `capcritic caption`: captions photos with a trained model, and prints lines of text or JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import capcritic
from capcritic.common.console import escape_control_characters, progress, say
from capcritic.common.dataset import Example
from capcritic.common.errors import DataError
from capcritic.common.readers.listing import visible_files
from capcritic.embedder.images.files import find_image_files, open_image
from capcritic.embedder.images.precomputed import NUMPY_SUFFIXES
from capcritic.learner.data.precomputed_features import PrecomputedFeatures
from capcritic.learner.inference import ImageInput, check_objects_argument, load_precomputed_regions
from capcritic.learner.saved_model import find_model, read_card

# Matches names such as COCO_val2014_000000391895.jpg and 000000391895.jpg. The group is the image's id.
COCO_FILE_NAME = re.compile(r"(?:COCO_(?:train|val|test)\d{4}_)?(0[0-9]{11})(?:\.\w+){1,2}", re.IGNORECASE)


def caption_photos(
    run: Path,
    targets: Sequence[Path],
    *,
    objects: Path | None,
    model: str | None,
    beam: int | None,
    as_json: bool,
    device: str,
) -> None:
    """Prints a caption for each photo in `targets`, which are files or folders.

    A photo that cannot be read is reported and skipped, and `DataError` is raised after the others are printed.
    """
    card = read_card(find_model(run))
    check_objects_argument(card, objects is not None, "--objects")

    # A model that was trained on precomputed features takes files of features in place of photos.
    feature_size = card.precomputed.get(card.model.sources[0])
    paths = []
    for target in targets:
        paths.extend(_list_inputs(target, as_features=feature_size is not None))

    examples = [Example(path.stem, path, (), None) for path in paths] if objects else []
    object_features = PrecomputedFeatures(objects, examples, "objects") if objects else None
    captioner = capcritic.load_captioner(run, device=device, model=model)

    readable_paths: list[Path] = []
    pending_objects: list[ImageInput] = []

    def read_images() -> Iterator[ImageInput]:
        """Yields the readable images one at a time, so that they are never all in memory."""
        with progress("Captioning", len(paths)) as advance:
            for index, path in enumerate(paths):
                try:
                    image = load_precomputed_regions(path, feature_size) if feature_size else open_image(path)
                    if object_features:
                        pending_objects.append(object_features.read(examples[index], card.object_size))
                except DataError as error:
                    say(str(error))
                else:
                    readable_paths.append(path)
                    yield image
                advance(1, "")

    def read_objects() -> Iterator[ImageInput]:
        """Yields the objects of the image that was read last. The captioner asks for them right after that image."""
        while pending_objects:
            yield pending_objects.pop()

    captions = captioner.caption(read_images(), beam=beam, objects=read_objects() if objects else None)
    if as_json:
        _print_json(readable_paths, captions)
    else:
        _print_lines(readable_paths, captions)

    unreadable_count = len(paths) - len(readable_paths)
    if unreadable_count:
        raise DataError(f"{unreadable_count:,} of {len(paths):,} images could not be read.")


def _list_inputs(target: Path, as_features: bool) -> list[Path]:
    """Returns the photos or feature files in a folder, or `target` itself if it is a file."""
    if not target.exists():
        raise DataError(f"{target} does not exist.")
    if not target.is_dir():
        return [target]

    if as_features:
        feature_files = [path for path in visible_files(target) if path.suffix.lower() in NUMPY_SUFFIXES]
        if not feature_files:
            raise DataError(f"{target} holds no .npy or .npz features, which this model takes.")
        return feature_files

    photos = find_image_files(target)
    if not photos:
        raise DataError(f"{target} holds no images.")
    return photos


def _print_json(paths: Sequence[Path], captions: Sequence[str]) -> None:
    """Prints the captions in COCO's results format."""
    records = []
    for path, caption in zip(paths, captions, strict=True):
        records.append({"image_id": _image_id(path), "image": str(path), "caption": caption})
    print(json.dumps(records, indent=1))


def _print_lines(paths: Sequence[Path], captions: Sequence[str]) -> None:
    """Prints a line for each photo, with a tab between its path and its caption."""
    for path, caption in zip(paths, captions, strict=True):
        name = str(path)
        if not name.isprintable():
            name = repr(name)
        print(f"{name}\t{escape_control_characters(caption)}")


def _image_id(path: Path) -> int | str:
    """Returns the numeric id of a COCO photo, which COCO's server and pycocotools require, or else the file's name."""
    match = COCO_FILE_NAME.fullmatch(path.name)
    return int(match[1]) if match else path.name
