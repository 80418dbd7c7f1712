"""Photos to the square, normalised pixels that a backbone takes."""

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

Rgb = tuple[float, float, float]


class Preprocessing(BaseModel):
    """Stored with a model, so that its input never shifts with the defaults of another library."""

    size: int
    short_edge: int | None
    """Scale the short edge to this and crop the centre. None stretches the whole photo instead."""
    mean: Rgb
    std: Rgb

    def pixels(self, image: Image.Image) -> Tensor:
        box = None
        if self.short_edge is not None:
            # Cropping first gives the same picture, without scaling all of a very long one.
            side = min(image.size) * self.size / self.short_edge
            left, top = (image.width - side) / 2, (image.height - side) / 2
            box = (left, top, left + side, top + side)
        square = image.resize((self.size, self.size), Image.Resampling.BICUBIC, box)
        scaled = torch.from_numpy(np.array(square)) / 255
        return ((scaled - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)
