"""`capcritic caption`: photos in, lines or JSON out."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

import capcritic
from capcritic.common.console import progress, say
from capcritic.common.errors import DataError
from capcritic.embedder.images import images_in, open_image


def caption_photos(run: Path, targets: Sequence[Path], beam: int | None, as_json: bool, device: str) -> None:
    """Caption every photo that can be read. The others are named, and are an error at the end."""
    paths = [path for target in targets for path in _expand(target)]
    captioner = capcritic.load_captioner(run, device=device)
    readable: list[Path] = []

    def photos() -> Iterator[Image.Image]:
        with progress("Captioning", len(paths)) as advance:
            for path in paths:
                try:
                    image = open_image(path)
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


def _expand(target: Path) -> list[Path]:
    if not target.exists():
        raise DataError(f"{target} does not exist.")
    paths = images_in(target) if target.is_dir() else [target]
    if not paths:
        raise DataError(f"{target} holds no images.")
    return paths
