"""`capcritic caption`: photos in, lines or JSON out."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import capcritic
from capcritic.common.console import progress, say
from capcritic.common.errors import DataError
from capcritic.embedder.images import images_in, open_image
from capcritic.embedder.precomputed.numpy_files import NUMPY_SUFFIXES
from capcritic.learner.inference import ImageInput, regions_for
from capcritic.learner.saved_model import find_model, read_card


def caption_photos(run: Path, targets: Sequence[Path], beam: int | None, as_json: bool, device: str) -> None:
    """Caption every photo that can be read. The others are named, and are an error at the end."""
    card = read_card(find_model(run))
    paths = [path for target in targets for path in _expand(target, as_features=card.encoder is None)]
    captioner = capcritic.load_captioner(run, device=device)
    readable: list[Path] = []

    def photos() -> Iterator[ImageInput]:
        with progress("Captioning", len(paths)) as advance:
            for path in paths:
                try:
                    image = open_image(path) if card.encoder else regions_for(path, card.feature_size)
                except DataError as error:
                    say(str(error))
                else:
                    readable.append(path)
                    yield image
                advance(1, "")

    captions = captioner.caption(photos(), beam=beam)
    pairs = list(zip(readable, captions, strict=True))
    if as_json:
        print(
            json.dumps([{"image_id": path.name, "image": str(path), "caption": text} for path, text in pairs], indent=1)
        )
    else:
        for path, text in pairs:
            print(f"{path if str(path).isprintable() else repr(str(path))}\t{text}")
    if len(readable) < len(paths):
        raise DataError(f"{len(paths) - len(readable):,} of {len(paths):,} images could not be read.")


def _expand(target: Path, as_features: bool) -> list[Path]:
    if not target.exists():
        raise DataError(f"{target} does not exist.")
    if not target.is_dir():
        return [target]
    arrays = (path for path in target.iterdir() if path.suffix.lower() in NUMPY_SUFFIXES)
    paths = sorted(arrays) if as_features else images_in(target)
    if not paths:
        raise DataError(
            f"{target} holds no {'.npy or .npz features, which this model takes' if as_features else 'images'}."
        )
    return paths
