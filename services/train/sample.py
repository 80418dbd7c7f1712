"""The built-in sample: seeded scenes of a large and a small shape, with five captions each."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from capcritic.common.errors import StorageError
from capcritic.common.files import replacing_folder

_SIDE = 96
_MARK = ".drawn-by-capcritic"
_COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (50, 90, 230),
    "yellow": (240, 210, 40),
    "purple": (160, 60, 200),
}
_BACKGROUNDS = {"white": (245, 245, 245), "grey": (130, 130, 130), "black": (20, 20, 20)}
_SHAPES = ("circle", "triangle", "cross")

# As with people's captions, the likeliest wording is short and vague, which leaves RL something to find.
_TEMPLATES = {
    "A {large}.": 3,
    "Two shapes on a {background} background.": 2,
    "A {big} {large} and a {little} {small}.": 3,
    "A {big} {large} {near} a {little} {small}.": 3,
    "A {little} {small} {near} a {big} {large}.": 2,
    "A {large} and a {small} on a {background} background.": 2,
    "There is a {big} {large} on a {background} background.": 2,
    "The {large} is bigger than the {small}.": 1,
}


@dataclass(frozen=True)
class _Thing:
    colour: str
    shape: str

    def __str__(self) -> str:
        return f"{self.colour} {self.shape}"


def is_built_in_sample(folder: Path) -> bool:
    return (folder / _MARK).exists()


def write_sample(folder: Path, count: int = 1000, seed: int = 0) -> Path:
    """Draw the scenes, unless they are there already, and return the path of their JSONL file."""
    listing = folder / "captions.jsonl"
    if not listing.exists():
        if folder.exists() and not is_built_in_sample(folder):
            raise StorageError(f"{folder} exists, and is not the built-in sample. Give a new folder as --out.")
        rng = random.Random(seed)
        with replacing_folder(folder) as draft:
            (draft / _MARK).touch()
            lines = []
            for number in range(count):
                name = f"scene-{number:04d}.png"
                picture, captions = _scene(rng)
                picture.save(draft / name)
                lines.append(json.dumps({"image": name, "captions": captions}) + "\n")
            (draft / listing.name).write_text("".join(lines), encoding="utf-8")
    return listing


def _scene(rng: random.Random) -> tuple[Image.Image, list[str]]:
    background = rng.choice(list(_BACKGROUNDS))
    large, small = (_Thing(colour, rng.choice(_SHAPES)) for colour in rng.sample(list(_COLOURS), 2))
    picture = Image.new("RGB", (_SIDE, _SIDE), _BACKGROUNDS[background])
    canvas = ImageDraw.Draw(picture)
    angle = rng.uniform(0, math.tau)
    for thing, distance, radius in ((large, 20, rng.uniform(22, 26)), (small, -32, rng.uniform(11, 14))):
        _draw(canvas, thing, _SIDE / 2 + distance * math.cos(angle), _SIDE / 2 + distance * math.sin(angle), radius)

    captions = [
        template.format(
            large=large,
            small=small,
            background=background,
            big=rng.choice(("big", "large")),
            little=rng.choice(("small", "little")),
            near=rng.choice(("next to", "beside", "near")),
        )
        for template in rng.choices(list(_TEMPLATES), list(_TEMPLATES.values()), k=5)
    ]
    return picture, captions


def _draw(canvas: ImageDraw.ImageDraw, thing: _Thing, x: float, y: float, radius: float) -> None:
    fill = _COLOURS[thing.colour]

    def box(half_width: float, half_height: float) -> tuple[float, float, float, float]:
        return x - half_width, y - half_height, x + half_width, y + half_height

    if thing.shape == "circle":
        canvas.ellipse(box(radius, radius), fill)
    elif thing.shape == "triangle":
        canvas.regular_polygon((x, y, 1.1 * radius), 3, fill=fill)
    else:
        canvas.rectangle(box(radius, 0.3 * radius), fill)
        canvas.rectangle(box(0.3 * radius, radius), fill)
