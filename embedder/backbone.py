"""Any transformers vision backbone, as an encoder of images into a pooled vector or a grid of regions."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
import transformers
from pydantic import BaseModel, Field, model_validator
from torch import Tensor, nn

from capcritic.common.errors import SettingError
from capcritic.common.settings import Settings
from capcritic.embedder.preprocessing import Preprocessing

FeatureKind = Literal["pooled", "grid"]
SCRATCH = "scratch"
_SCRATCH_SIZE = 48
_USUAL_SIZE = 224
_UNUSED_WEIGHTS = ("pooler", "mask_token", "num_batches_tracked")


class EncoderSettings(Settings):
    model: str = Field(default="facebook/dinov2-small", min_length=1)
    image_size: int | None = Field(default=None, ge=16, le=2048)
    short_edge: int | None = Field(default=None, ge=16, le=4096)

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.short_edge is not None and (self.image_size is None or self.image_size > self.short_edge):
            raise ValueError("short_edge needs an image_size, no larger than itself, to crop to")
        return self


class EncoderDescription(BaseModel):
    """All that shapes the features, other than the backbone itself."""

    kind: FeatureKind
    preprocessing: Preprocessing


class ImageEncoder(nn.Module):
    def __init__(self, backbone: nn.Module, description: EncoderDescription) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.description = description
        self.eval()
        size = description.preprocessing.size
        with torch.no_grad():
            self.feature_shape = tuple(self(torch.zeros(1, 3, size, size)).shape[1:])

    @classmethod
    def create(cls, settings: EncoderSettings, kind: FeatureKind) -> Self:
        """Download or open the backbone, and run it once, so that a wrong one fails before any work is done."""
        with _loading(f"encoder.model = '{settings.model}'"):
            backbone: nn.Module
            if settings.model == SCRATCH:
                config = transformers.ResNetConfig(
                    embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic"
                )
                backbone, size, mean, std = transformers.ResNetModel(config), _SCRATCH_SIZE, 0.5, 0.5
            else:
                backbone = _pretrained(settings.model)
                size, mean, std = _expected_input(settings.model)
            preprocessing = Preprocessing(
                size=settings.image_size or size, short_edge=settings.short_edge, mean=_rgb(mean), std=_rgb(std)
            )
            return cls(backbone, EncoderDescription(kind=kind, preprocessing=preprocessing))

    @classmethod
    def load(cls, folder: Path, description: EncoderDescription) -> Self:
        with _loading(str(folder)):
            return cls(_pretrained(str(folder.resolve(strict=True))), description)

    def save(self, folder: Path) -> None:
        with _quiet():
            self.backbone.save_pretrained(folder)

    def train(self, mode: bool = True) -> Self:
        # Also while it is fine-tuned: captioning batches are too small to re-estimate batch-norm statistics.
        return super().train(False)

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
        return torch.cat([hidden[:, 0], regions.mean(1)], dim=1) if extra else regions.mean(1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def fingerprint(self) -> str:
        """Made from the weights, not the name: a hub model can be revised, and a folder retrained or moved."""
        incidental = ("_name_or_path", "transformers_version", "architectures", "dtype")
        config = {key: value for key, value in self.backbone.config.to_dict().items() if key not in incidental}
        digest = hashlib.sha256(self.description.model_dump_json().encode())
        digest.update(json.dumps(config, sort_keys=True, default=str).encode())
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()


def _pretrained(name: str) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # The image half of a model such as CLIP. Only safetensors are read: the older format is a pickle.
    backbone, report = transformers.AutoModel.from_pretrained(
        name,
        config=getattr(config, "vision_config", config),
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED_WEIGHTS)):
        raise ValueError(f"its weights lack {len(missing)} tensor(s), such as {missing[0]}")
    if hasattr(backbone.config, "mask_ratio"):
        raise ValueError("it is a masked autoencoder, which hides and shuffles patches at random")
    return backbone


def _expected_input(name: str) -> tuple[int, Any, Any]:
    """The size, mean and standard deviation of the pixels that the backbone was trained on."""
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    sizes = (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size") or {}
    size = sizes.get("height") or sizes.get("shortest_edge") or _USUAL_SIZE
    return (size, processor["image_mean"], processor["image_std"]) if processor.get("do_normalize") else (size, 0, 1)


def _rgb(value: Any) -> tuple[float, float, float]:
    red, green, blue = torch.tensor(value, dtype=torch.float64).expand(3).tolist()
    return red, green, blue


@contextmanager
def _loading(what: str) -> Iterator[None]:
    # Asked for safetensors that a hub model lacks, transformers would otherwise call a conversion service.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        # Layers that the weights lack (often an unused pooler) are random. A fixed seed keeps the fingerprint stable.
        with _quiet(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:  # transformers reports a missing, damaged or unsuitable model through many types.
        raise SettingError(f"Cannot use {what} as an image encoder: {error}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the bars for reading weights, and the report that a classifier's head went unused."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda make_bar, args, options: make_bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
