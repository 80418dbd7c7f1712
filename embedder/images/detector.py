"""A transformers object detector, as an encoder of images into the features of their likeliest objects."""

from pathlib import Path
from typing import Any, Self

import transformers
from pydantic import Field
from torch import Tensor, nn

from capcritic.common.settings import Settings
from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder, Preprocessing, expected_input
from capcritic.embedder.pretrained import load_part, load_weights, loading, quiet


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


_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def without_timm(config: Any) -> dict[str, Any]:
    """Change `config`, if it has such a backbone, and give the options that `from_pretrained` then needs."""
    timm = getattr(config, "backbone_config", None)
    depths = _DEPTHS.get(getattr(timm, "backbone", ""))
    if depths is None or getattr(config, "dilation", False):
        return {}
    stages: dict[str, Any] = {"depths": depths, "out_indices": list(config.backbone_config.out_indices)}
    config.backbone_config = transformers.ResNetConfig(**stages)

    layers = {"embedder.embedder": ("conv1", "bn1")}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            layers |= {f"{new}.layer.{n}": (f"{old}.conv{n + 1}", f"{old}.bn{n + 1}") for n in range(3)}
            layers[f"{new}.shortcut"] = (f"{old}.downsample.0", f"{old}.downsample.1")
    renamed = {
        f"backbone.conv_encoder.model.{old}.".replace(".", r"\."): f"backbone.model.{new}.{part}."
        for new, pair in layers.items()
        for old, part in zip(pair, ("convolution", "normalization"), strict=True)
    }
    return {"key_mapping": renamed}
