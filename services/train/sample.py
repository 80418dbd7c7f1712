"""Draws the built-in sample: random scenes of a large and a small shape, with five captions each."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from capcritic.common.errors import StorageError
from capcritic.common.files import replacing_folder

IMAGE_SIZE = 96
_CAPTIONS_PER_SCENE = 5
_MARKER_FILE = ".drawn-by-capcritic"
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (50, 90, 230),
    "yellow": (240, 210, 40),
    "purple": (160, 60, 200),
}
BACKGROUNDS = {"white": (245, 245, 245), "grey": (130, 130, 130), "black": (20, 20, 20)}
SHAPES = ("circle", "triangle", "cross")

# Each caption template with its relative frequency.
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
class Figure:
    """A coloured shape in a scene. Its string form is the phrase that a caption uses for the shape."""

    colour: str
    shape: str

    def __str__(self) -> str:
        return f"{self.colour} {self.shape}"


def is_built_in_sample(folder: Path) -> bool:
    """Returns whether `write_sample` wrote this folder."""
    return (folder / _MARKER_FILE).exists()


def write_sample(folder: Path, count: int = 1000, seed: int = 0) -> Path:
    """Draws the scenes, unless they are in the folder already, and returns the path of their JSONL file."""
    captions_file = folder / "captions.jsonl"
    if captions_file.exists():
        return captions_file
    if folder.exists() and not is_built_in_sample(folder):
        raise StorageError(f"{folder} exists, and is not the built-in sample. Give a new folder as --out.")

    rng = random.Random(seed)
    with replacing_folder(folder) as draft:
        (draft / _MARKER_FILE).touch()
        lines = []
        for number in range(count):
            name = f"scene-{number:04d}.png"
            picture, captions = _random_scene(rng)
            picture.save(draft / name)
            lines.append(json.dumps({"image": name, "captions": captions}) + "\n")
        (draft / captions_file.name).write_text("".join(lines), encoding="utf-8")
    return captions_file


def _random_scene(rng: random.Random) -> tuple[Image.Image, list[str]]:
    """Returns a picture and its captions. The order of the random draws must stay, or old runs could not resume."""
    background = rng.choice(list(BACKGROUNDS))
    large_colour, small_colour = rng.sample(list(COLOURS), 2)
    large = Figure(large_colour, rng.choice(SHAPES))
    small = Figure(small_colour, rng.choice(SHAPES))

    # The two figures lie on opposite sides of the centre, along a line at a random angle.
    picture = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), BACKGROUNDS[background])
    canvas = ImageDraw.Draw(picture)
    angle = rng.uniform(0, math.tau)
    _draw(canvas, large, angle, distance=20, radius=rng.uniform(22, 26))
    _draw(canvas, small, angle, distance=-32, radius=rng.uniform(11, 14))

    captions = []
    for template in rng.choices(list(_TEMPLATES), list(_TEMPLATES.values()), k=_CAPTIONS_PER_SCENE):
        caption = template.format(
            large=large,
            small=small,
            background=background,
            big=rng.choice(("big", "large")),
            little=rng.choice(("small", "little")),
            near=rng.choice(("next to", "beside", "near")),
        )
        captions.append(caption)
    return picture, captions


def _draw(canvas: ImageDraw.ImageDraw, figure: Figure, angle: float, distance: float, radius: float) -> None:
    """Draws a figure at this angle and distance from the picture's centre."""
    x = IMAGE_SIZE / 2 + distance * math.cos(angle)
    y = IMAGE_SIZE / 2 + distance * math.sin(angle)
    draw_figure(canvas, figure, x, y, radius)


def draw_figure(canvas: ImageDraw.ImageDraw, figure: Figure, x: float, y: float, radius: float) -> None:
    """Draws a figure with its centre at (x, y)."""
    fill = COLOURS[figure.colour]

    def box(half_width: float, half_height: float) -> tuple[float, float, float, float]:
        return x - half_width, y - half_height, x + half_width, y + half_height

    if figure.shape == "circle":
        canvas.ellipse(box(radius, radius), fill)
    elif figure.shape == "triangle":
        canvas.regular_polygon((x, y, 1.1 * radius), 3, fill=fill)
    else:
        canvas.rectangle(box(radius, 0.3 * radius), fill)
        canvas.rectangle(box(0.3 * radius, radius), fill)
