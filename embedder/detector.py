"""A transformers object detector, as an encoder of images into the features of their likeliest objects."""

from pathlib import Path
from typing import Any, Self

import transformers
from pydantic import Field
from torch import Tensor, nn

from capcritic.common.settings import Settings
from capcritic.embedder.backbone import EncoderDescription, ImageEncoder, expected_input
from capcritic.embedder.preprocessing import Preprocessing
from capcritic.embedder.pretrained import load_part, load_weights, loading, quiet
from capcritic.embedder.timm_resnet import without_timm


class DetectorSettings(Settings):
    model: str = Field(default="facebook/detr-resnet-50", min_length=1)
    image_size: int = Field(default=224, ge=32, le=2048)
    count: int = Field(default=36, ge=1, le=1000)


class Detector(ImageEncoder):
    """Any model of DETR's family: it answers a fixed set of queries, each with a vector and class scores."""

    role = "an object detector"

    @classmethod
    def from_settings(cls, settings: DetectorSettings) -> Self:
        with loading(f"objects.model = '{settings.model}'", cls.role):
            model, (_, mean, std) = cls.pretrained(settings.model), expected_input(settings.model)
            pixels = Preprocessing(size=settings.image_size, short_edge=None, mean=mean, std=std)
            return cls(model, EncoderDescription(kind="objects", preprocessing=pixels, regions=settings.count))

    @staticmethod
    def pretrained(name: str) -> nn.Module:
        config = load_part(transformers.AutoConfig, name)
        options = without_timm(config)
        return load_weights(transformers.AutoModelForObjectDetection, name, config, **options)

    def save(self, folder: Path) -> None:
        with quiet():  # Under the names of the ResNet that the saved configuration describes, not timm's.
            self.backbone.save_pretrained(folder, save_original_format=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, objects, D], the most confident first."""
        output: Any = self.backbone(pixel_values=pixels)
        logits, queries = output.logits.float(), output.logits.shape[1]
        has_background_class = logits.shape[2] > self.backbone.config.num_labels
        confidence = (logits.softmax(2)[..., :-1] if has_background_class else logits).amax(2)
        best = confidence.topk(min(self.description.regions or queries, queries), dim=1).indices
        return output.last_hidden_state[:, -queries:].take_along_dim(best[:, :, None], dim=1)
