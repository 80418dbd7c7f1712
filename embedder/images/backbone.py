"""Any transformers vision backbone, as an encoder of images into a pooled vector or a grid of regions."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import transformers
from PIL import Image
from pydantic import BaseModel, Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from capcritic.common.settings import Settings
from capcritic.embedder.devices import uses_bf16
from capcritic.embedder.precision import has_int8, round_to_int8
from capcritic.embedder.pretrained import fingerprint_of, load_part, load_weights, loading, quiet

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


FeatureKind = Literal["pooled", "grid", "cells", "objects"]
CpuPrecision = Literal["float32", "int8"]
SCRATCH = "scratch"
_SCRATCH_SIZE = 48
_USUAL_SIZE = 224
_HALF = (0.5, 0.5, 0.5)


class EncoderSettings(Settings):
    model: str = Field(default="facebook/dinov2-small", min_length=1)
    image_size: int | None = Field(default=None, ge=16, le=2048)
    short_edge: int | None = Field(default=None, ge=16, le=4096)
    cells: int = Field(default=4, ge=1, le=64)
    pool_grid: bool = False
    precision: CpuPrecision = "float32"

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.short_edge is not None and (self.image_size is None or self.image_size > self.short_edge):
            raise ValueError("short_edge needs an image_size, no larger than itself, to crop to")
        return self


class EncoderDescription(BaseModel):
    """All that shapes the features, other than the backbone itself."""

    kind: FeatureKind
    preprocessing: Preprocessing | None
    """None for half of a pretrained captioner, which has its own image processor."""
    regions: int | None = None
    """The most cells, or objects, that an image has."""
    precision: CpuPrecision = "float32"
    """Of its frozen features on an x86 CPU. The weights are kept in float32."""


class ImageEncoder(nn.Module):
    role: ClassVar[str] = "an image encoder"

    def __init__(self, backbone: nn.Module, description: EncoderDescription) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.description = description
        self.eval()
        with torch.no_grad():
            self.feature_shape = tuple(self(self.pixels(Image.new("RGB", (64, 64)))[None]).shape[1:])

    @classmethod
    def create(cls, settings: EncoderSettings, kind: FeatureKind) -> Self:
        """Download or open the backbone, and run it once, so that a wrong one fails before any work is done."""
        with loading(f"encoder.model = '{settings.model}'", cls.role):
            backbone: nn.Module
            if settings.model == SCRATCH:
                config = transformers.ResNetConfig(
                    embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic"
                )
                backbone, size, mean, std = transformers.ResNetModel(config), _SCRATCH_SIZE, _HALF, _HALF
            else:
                backbone = cls.pretrained(settings.model)
                size, mean, std = expected_input(settings.model)
            size = settings.image_size or size
            preprocessing = Preprocessing(size=size, short_edge=settings.short_edge, mean=mean, std=std)
            kind = "cells" if kind == "grid" and settings.pool_grid else kind
            regions = settings.cells**2 if kind == "cells" else None
            described = EncoderDescription(
                kind=kind, preprocessing=preprocessing, regions=regions, precision=settings.precision
            )
            return cls(backbone, described)

    @classmethod
    def load(cls, folder: Path, description: EncoderDescription) -> Self:
        with loading(str(folder), cls.role):
            return cls(cls.pretrained(str(folder.resolve(strict=True))), description)

    @staticmethod
    def pretrained(name: str) -> nn.Module:
        config = load_part(transformers.AutoConfig, name)
        # The image half of a model such as CLIP.
        backbone = load_weights(transformers.AutoModel, name, getattr(config, "vision_config", config))
        if hasattr(backbone.config, "mask_ratio"):
            raise ValueError("it is a masked autoencoder, which hides and shuffles patches at random")
        return backbone

    def save(self, folder: Path) -> None:
        with quiet():
            self.backbone.save_pretrained(folder)

    def train(self, mode: bool = True) -> Self:
        # Also while it is fine-tuned: captioning batches are too small to re-estimate batch-norm statistics.
        return super().train(False)

    def pixels(self, image: Image.Image) -> Tensor:
        assert self.description.preprocessing is not None
        return self.description.preprocessing.pixels(image)

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, D] or [B, regions, D]. A pooled vector is the class token, if there is one, and the mean region."""
        hidden = self.backbone(pixel_values=pixels).last_hidden_state
        if hidden.ndim == 4:
            extra, regions = 0, hidden.flatten(2).transpose(1, 2)
        else:  # The tokens before the square of patches are the class token and any registers.
            extra = hidden.shape[1] - math.isqrt(hidden.shape[1]) ** 2
            regions = hidden[:, extra:]
        if self.description.kind == "grid":
            return regions
        if self.description.kind == "cells":
            return self._cells(regions, hidden[:, :1] if extra else None)
        return torch.cat([hidden[:, 0], regions.mean(1)], dim=1) if extra else regions.mean(1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def arithmetic(self) -> Literal["int8", "bf16", "fp32"]:
        """Of its frozen features, on the device where it is."""
        if self.description.precision == "int8" and has_int8(self.device):
            return "int8"
        return "bf16" if uses_bf16(self.device) else "fp32"

    def frozen(self) -> Self:
        """For features that need no gradient. In int8 it is a copy, so that this one can be saved and fine-tuned."""
        if self.arithmetic != "int8":
            return self
        copy = deepcopy(self)
        round_to_int8(copy)
        return copy

    def fingerprint(self) -> str:
        return fingerprint_of(self.backbone, self.description.model_dump_json(exclude_defaults=True))

    def _cells(self, patches: Tensor, class_token: Tensor | None) -> Tensor:
        """The map averaged down to a small square. The class token joins each cell, so their mean has it too."""
        assert self.description.regions is not None
        side = math.isqrt(patches.shape[1])
        square = patches.transpose(1, 2).unflatten(2, (side, side))
        pooled = functional.adaptive_avg_pool2d(square, min(side, math.isqrt(self.description.regions)))
        cells = pooled.flatten(2).transpose(1, 2)
        return cells if class_token is None else torch.cat([class_token.expand_as(cells), cells], dim=2)


def expected_input(name: str) -> tuple[int, Rgb, Rgb]:
    """The size, mean and standard deviation of the pixels that the backbone was trained on."""
    processor = load_part(transformers.AutoImageProcessor, name).to_dict()
    sizes = (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size") or {}
    size = sizes.get("height") or sizes.get("shortest_edge") or _USUAL_SIZE
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize") else (0, 1)
    return size, _rgb(mean), _rgb(std)


def _rgb(value: Any) -> Rgb:
    red, green, blue = torch.tensor(value, dtype=torch.float64).expand(3).tolist()
    return red, green, blue
