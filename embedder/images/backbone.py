"""Wraps any transformers vision backbone as an image encoder, which returns a pooled vector or a grid of regions."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
import transformers
from PIL import Image
from pydantic import BaseModel, Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from capcritic.common.settings import Settings
from capcritic.embedder.devices import uses_bf16
from capcritic.embedder.precision import quantize_to_int8, supports_int8
from capcritic.embedder.pretrained import (
    load_pretrained_component,
    load_weights,
    loading_model,
    model_fingerprint,
    silence_transformers,
)

Rgb = tuple[float, float, float]
FeatureKind = Literal["pooled", "grid", "cells", "objects"]
"""What an encoder returns for an image: one vector, or a vector for each patch, pooled grid cell or detected object."""
CpuPrecision = Literal["float32", "int8"]

# This value of `encoder.model` selects a small, randomly initialized ResNet.
SCRATCH = "scratch"
DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
# Captioners have been trained well on these encoders' int8 features. No other encoder has been tried in int8.
ENCODERS_TRIED_IN_INT8 = frozenset({DEFAULT_ENCODER, "facebook/dinov2-small"})
_DEFAULT_IMAGE_SIZE = 224


class InputFormat(NamedTuple):
    """The image size and the normalization that a backbone expects."""

    size: int
    mean: Rgb
    std: Rgb


_SCRATCH_INPUT_FORMAT = InputFormat(size=48, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


class Preprocessing(BaseModel):
    """How a photo is resized and normalized.

    This is saved with a model, so that the model's input does not change with the defaults of another library.
    """

    size: int
    """The side of the square input, in pixels."""
    short_edge: int | None
    """The length to scale the short edge to before a centre crop. None stretches the whole photo instead."""
    mean: Rgb
    std: Rgb

    def pixels(self, image: Image.Image) -> Tensor:
        """Returns an RGB image as a normalized tensor of the shape [3, size, size]."""
        crop_box = None
        if self.short_edge is not None:
            # Cropping before scaling gives the same result, and avoids scaling the whole of a very long image.
            side = min(image.size) * self.size / self.short_edge
            left = (image.width - side) / 2
            top = (image.height - side) / 2
            crop_box = (left, top, left + side, top + side)

        square = image.resize((self.size, self.size), Image.Resampling.BICUBIC, crop_box)
        scaled = torch.from_numpy(np.array(square)) / 255
        normalized = (scaled - torch.tensor(self.mean)) / torch.tensor(self.std)
        return normalized.permute(2, 0, 1)


class EncoderSettings(Settings):
    """The `encoder` table of a recipe."""

    model: str = Field(default=DEFAULT_ENCODER, min_length=1)
    """The backbone's name on the hub, its folder, or "scratch"."""
    image_size: int | None = Field(default=None, ge=16, le=2048)
    """The side of the square input. None takes the size that the backbone was trained on."""
    short_edge: int | None = Field(default=None, ge=16, le=4096)
    """The length to scale the short edge to before a centre crop. None stretches the whole photo instead."""
    cells: int = Field(default=4, ge=1, le=64)
    """The number of cells along each side of a pooled grid."""
    pool_grid: bool = False
    """Whether a captioner that attends to every patch gets the pooled grid instead."""
    precision: CpuPrecision = "float32"

    @model_validator(mode="after")
    def _check_crop_fits(self) -> Self:
        if self.short_edge is None:
            return self
        if self.image_size is None or self.image_size > self.short_edge:
            raise ValueError("short_edge needs an image_size, no larger than itself, to crop to")
        return self


class EncoderDescription(BaseModel):
    """Everything that determines an encoder's features, apart from the backbone itself."""

    kind: FeatureKind
    preprocessing: Preprocessing | None
    """The preprocessing, or None for the vision tower of a pretrained captioner, which has its own image processor."""
    regions: int | None = None
    """The maximum number of cells or objects in an image."""
    precision: CpuPrecision = "float32"
    """The precision in which frozen features are computed on an x86 CPU. The weights are kept in float32."""


class ImageEncoder(nn.Module):
    """A vision backbone with its preprocessing and pooling. It always stays in eval mode."""

    role: ClassVar[str] = "an image encoder"
    """What the model is used as, for error messages."""

    def __init__(self, backbone: nn.Module, description: EncoderDescription) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.description = description
        self.eval()

        with torch.no_grad():
            blank_pixels = self.pixels(Image.new("RGB", (64, 64)))
            blank_features = self(blank_pixels[None])
        self.feature_shape = tuple(blank_features.shape[1:])

    @classmethod
    def create(cls, settings: EncoderSettings, kind: FeatureKind) -> Self:
        """Downloads or opens the backbone and runs it once, so that a wrong one fails before any work is done."""
        with loading_model(f"encoder.model = '{settings.model}'", cls.role):
            if settings.model == SCRATCH:
                backbone = _build_scratch_backbone()
                input_format = _SCRATCH_INPUT_FORMAT
            else:
                backbone = cls.pretrained(settings.model)
                input_format = load_input_format(settings.model)

            preprocessing = Preprocessing(
                size=settings.image_size or input_format.size,
                short_edge=settings.short_edge,
                mean=input_format.mean,
                std=input_format.std,
            )
            if kind == "grid" and settings.pool_grid:
                kind = "cells"
            description = EncoderDescription(
                kind=kind,
                preprocessing=preprocessing,
                regions=settings.cells**2 if kind == "cells" else None,
                precision=settings.precision,
            )
            return cls(backbone, description)

    @classmethod
    def load(cls, folder: Path, description: EncoderDescription) -> Self:
        """Loads an encoder whose backbone `save` wrote to `folder`."""
        with loading_model(str(folder), cls.role):
            backbone = cls.pretrained(str(folder.resolve(strict=True)))
            return cls(backbone, description)

    @staticmethod
    def pretrained(name: str) -> nn.Module:
        """Loads a backbone from the hub or a folder. For a model such as CLIP, it loads only the vision tower."""
        config = load_pretrained_component(transformers.AutoConfig, name)
        vision_config = getattr(config, "vision_config", config)
        backbone = load_weights(transformers.AutoModel, name, vision_config)
        if hasattr(backbone.config, "mask_ratio"):
            raise ValueError("it is a masked autoencoder, which hides and shuffles patches at random")
        return backbone

    def save(self, folder: Path) -> None:
        """Writes the backbone to `folder`. The caller stores the description."""
        with silence_transformers():
            self.backbone.save_pretrained(folder)

    def train(self, mode: bool = True) -> Self:
        # This holds during fine-tuning too: captioning batches are too small to re-estimate batch-norm statistics.
        return super().train(False)

    def pixels(self, image: Image.Image) -> Tensor:
        """Returns an RGB image as the tensor that `forward` takes, without a batch dimension."""
        assert self.description.preprocessing is not None
        return self.description.preprocessing.pixels(image)

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns features of the shape [batch, size] if they are pooled, and otherwise [batch, regions, size].

        A pooled vector is the mean over the patches, preceded by the class token if the backbone has one.
        """
        hidden = self.backbone(pixel_values=pixels).last_hidden_state
        if hidden.ndim == 4:  # A convolutional network returns [batch, channels, height, width].
            prefix_tokens = 0
            patches = hidden.flatten(2).transpose(1, 2)
        else:  # In a transformer, the class token and any registers come before the square of patches.
            prefix_tokens = hidden.shape[1] - math.isqrt(hidden.shape[1]) ** 2
            patches = hidden[:, prefix_tokens:]

        if self.description.kind == "grid":
            return patches
        if self.description.kind == "cells":
            class_token = hidden[:, :1] if prefix_tokens else None
            return self._pool_to_cells(patches, class_token)
        if prefix_tokens:
            return torch.cat([hidden[:, 0], patches.mean(1)], dim=1)
        return patches.mean(1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def feature_precision(self) -> Literal["int8", "bf16", "fp32"]:
        """The precision in which frozen features are computed on the current device."""
        if self.description.precision == "int8" and supports_int8(self.device):
            return "int8"
        return "bf16" if uses_bf16(self.device) else "fp32"

    def frozen(self) -> Self:
        """Returns the encoder to use for features that need no gradient.

        In int8, the result is a quantized copy, so that this encoder can still be saved and fine-tuned.
        """
        if self.feature_precision != "int8":
            return self
        quantized = deepcopy(self)
        quantize_to_int8(quantized)
        return quantized

    def fingerprint(self) -> str:
        """Returns a hash of the backbone and the description, which names the encoder's feature cache."""
        return model_fingerprint(self.backbone, self.description.model_dump_json(exclude_defaults=True))

    def _pool_to_cells(self, patches: Tensor, class_token: Tensor | None) -> Tensor:
        """Average-pools the patches to a smaller square grid.

        The class token is concatenated to every cell, so that the mean over the cells includes the class token too.
        """
        assert self.description.regions is not None
        patches_per_side = math.isqrt(patches.shape[1])
        cells_per_side = min(patches_per_side, math.isqrt(self.description.regions))

        feature_map = patches.transpose(1, 2).unflatten(2, (patches_per_side, patches_per_side))
        pooled_map = functional.adaptive_avg_pool2d(feature_map, cells_per_side)
        cells = pooled_map.flatten(2).transpose(1, 2)
        if class_token is None:
            return cells
        return torch.cat([class_token.expand_as(cells), cells], dim=2)


def load_input_format(name: str) -> InputFormat:
    """Reads the size and the normalization that a backbone was trained with from its image processor."""
    processor = load_pretrained_component(transformers.AutoImageProcessor, name).to_dict()

    crop_sizes = processor.get("crop_size") if processor.get("do_center_crop") else None
    sizes = crop_sizes or processor.get("size") or {}
    size = sizes.get("height") or sizes.get("shortest_edge") or _DEFAULT_IMAGE_SIZE

    if not processor.get("do_normalize"):
        return InputFormat(size, mean=_per_channel(0), std=_per_channel(1))
    return InputFormat(size, mean=_per_channel(processor["image_mean"]), std=_per_channel(processor["image_std"]))


def _build_scratch_backbone() -> nn.Module:
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic")
    return transformers.ResNetModel(config)


def _per_channel(value: Any) -> Rgb:
    """Broadcasts one number, or a list of one or three, to three floats."""
    red, green, blue = torch.tensor(value, dtype=torch.float64).expand(3).tolist()
    return red, green, blue
