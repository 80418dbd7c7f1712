"""Draws scenes of several shapes with long descriptions. Each scene's objects are known, so errors can be counted."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from capcritic.common.errors import StorageError
from capcritic.common.files import replacing_folder
from capcritic.services.train.sample import BACKGROUNDS, COLOURS, IMAGE_SIZE, SHAPES, Figure, draw_figure

CAPTIONS_FILE = "captions.jsonl"
SYNONYMS_FILE = "synonyms.txt"

_CAPTIONS_PER_SCENE = 2
_OBJECT_COUNTS = (3, 4, 5, 6)
# These are the cells of a grid of 3 by 3, in reading order.
_PLACES = (
    "at the top left",
    "at the top",
    "at the top right",
    "on the left",
    "in the middle",
    "on the right",
    "at the bottom left",
    "at the bottom",
    "at the bottom right",
)
_SENTENCES = ("There is a {figure} {place}.", "A {figure} lies {place}.", "A {figure} can be seen {place}.")
# As people do, a description leaves some things out.
_CHANCE_OF_A_MENTION = 0.8
_FIGURES = [Figure(colour, shape) for colour in COLOURS for shape in SHAPES]


def write_long_scenes(folder: Path, count: int) -> Path:
    """Draws the scenes into a new folder, with a file of their objects' names for `chair`. Returns their JSONL file."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise StorageError(f"{folder} is not empty. Give a new folder.")

    rng = random.Random(0)
    with replacing_folder(folder) as draft:
        lines = []
        for number in range(count):
            name = f"scene-{number:04d}.png"
            figure_by_cell = _random_layout(rng)
            _draw_scene(figure_by_cell, rng).save(draft / name)

            captions = [_describe(figure_by_cell, rng) for _ in range(_CAPTIONS_PER_SCENE)]
            objects = [str(figure) for figure in figure_by_cell.values()]
            lines.append(json.dumps({"image": name, "captions": captions, "objects": objects}) + "\n")
        (draft / CAPTIONS_FILE).write_text("".join(lines), encoding="utf-8")
        (draft / SYNONYMS_FILE).write_text("".join(f"{figure}\n" for figure in _FIGURES), encoding="utf-8")
    return folder / CAPTIONS_FILE


def _random_layout(rng: random.Random) -> dict[int, Figure]:
    """Returns some different figures by their cells, in reading order."""
    count = rng.choice(_OBJECT_COUNTS)
    cells = sorted(rng.sample(range(len(_PLACES)), count))
    return dict(zip(cells, rng.sample(_FIGURES, count), strict=True))


def _draw_scene(figure_by_cell: dict[int, Figure], rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), rng.choice(list(BACKGROUNDS.values())))
    canvas = ImageDraw.Draw(picture)
    cell_size = IMAGE_SIZE / 3
    for cell, figure in figure_by_cell.items():
        row, column = divmod(cell, 3)
        x = (column + 0.5) * cell_size + rng.uniform(-2, 2)
        y = (row + 0.5) * cell_size + rng.uniform(-2, 2)
        draw_figure(canvas, figure, x, y, radius=rng.uniform(11, 14))
    return picture


def _describe(figure_by_cell: dict[int, Figure], rng: random.Random) -> str:
    cells = [cell for cell in figure_by_cell if rng.random() < _CHANCE_OF_A_MENTION] or list(figure_by_cell)
    return " ".join(rng.choice(_SENTENCES).format(figure=figure_by_cell[cell], place=_PLACES[cell]) for cell in cells)
