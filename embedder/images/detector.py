"""Wraps a transformers object detector as an image encoder, which returns the features of the likeliest objects."""

from pathlib import Path
from typing import Any, Self

import transformers
from pydantic import Field
from torch import Tensor, nn

from capcritic.common.settings import Settings
from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder, Preprocessing, load_input_format
from capcritic.embedder.pretrained import load_pretrained_component, load_weights, loading_model, silence_transformers

# The number of blocks in each stage of the timm ResNets that can be converted.
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_CONVOLUTIONS_PER_BLOCK = 3


class DetectorSettings(Settings):
    """The `objects` table of a recipe."""

    model: str = Field(default="facebook/detr-resnet-50", min_length=1)
    image_size: int = Field(default=224, ge=32, le=2048)
    count: int = Field(default=36, ge=1, le=1000)
    """The number of objects to keep for each image."""


class Detector(ImageEncoder):
    """A detector of the DETR family, which returns a vector and class scores for each of a fixed set of queries."""

    role = "an object detector"

    @classmethod
    def from_settings(cls, settings: DetectorSettings) -> Self:
        """Downloads or opens the detector and runs it once, so that a wrong one fails before any work is done."""
        with loading_model(f"objects.model = '{settings.model}'", cls.role):
            model = cls.pretrained(settings.model)
            input_format = load_input_format(settings.model)
            preprocessing = Preprocessing(
                size=settings.image_size, short_edge=None, mean=input_format.mean, std=input_format.std
            )
            description = EncoderDescription(kind="objects", preprocessing=preprocessing, regions=settings.count)
            return cls(model, description)

    @staticmethod
    def pretrained(name: str) -> nn.Module:
        config = load_pretrained_component(transformers.AutoConfig, name)
        options = _replace_timm_backbone(config)
        return load_weights(transformers.AutoModelForObjectDetection, name, config, **options)

    def save(self, folder: Path) -> None:
        with silence_transformers():
            # The saved configuration describes transformers' ResNet, so the weights must not get timm's names back.
            self.backbone.save_pretrained(folder, save_original_format=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns features of the shape [batch, objects, size], with the most confident object first."""
        output: Any = self.backbone(pixel_values=pixels)
        logits = output.logits.float()
        _, query_count, class_count = logits.shape

        has_background_class = class_count > self.backbone.config.num_labels
        class_scores = logits.softmax(2)[..., :-1] if has_background_class else logits
        confidence = class_scores.amax(2)

        object_count = min(self.description.regions or query_count, query_count)
        top_queries = confidence.topk(object_count, dim=1).indices
        query_features = output.last_hidden_state[:, -query_count:]
        return query_features.take_along_dim(top_queries[:, :, None], dim=1)


def _replace_timm_backbone(config: Any) -> dict[str, Any]:
    """Replaces a timm ResNet in `config` with transformers' own ResNet, so that timm need not be installed.

    Returns the options that `from_pretrained` then needs. Any other backbone is left as it is, and needs no options.
    """
    timm_config = getattr(config, "backbone_config", None)
    depths = _RESNET_DEPTHS.get(getattr(timm_config, "backbone", ""))
    if depths is None or getattr(config, "dilation", False):
        return {}

    resnet_options: dict[str, Any] = {"depths": depths, "out_indices": list(config.backbone_config.out_indices)}
    config.backbone_config = transformers.ResNetConfig(**resnet_options)
    return {"key_mapping": _timm_key_mapping(depths)}


def _timm_key_mapping(depths: list[int]) -> dict[str, str]:
    """Returns a map from regular expressions for timm's weight names to the names in transformers' ResNet."""
    # For each of transformers' layers, this has timm's names for its convolution and its batch norm.
    timm_names = {"embedder.embedder": ("conv1", "bn1")}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            old_block = f"layer{stage + 1}.{block}"
            new_block = f"encoder.stages.{stage}.layers.{block}"
            for index in range(_CONVOLUTIONS_PER_BLOCK):
                convolution = f"{old_block}.conv{index + 1}"
                batch_norm = f"{old_block}.bn{index + 1}"
                timm_names[f"{new_block}.layer.{index}"] = (convolution, batch_norm)
            timm_names[f"{new_block}.shortcut"] = (f"{old_block}.downsample.0", f"{old_block}.downsample.1")

    key_mapping = {}
    for layer, (convolution, batch_norm) in timm_names.items():
        key_mapping[_timm_key_pattern(convolution)] = f"backbone.model.{layer}.convolution."
        key_mapping[_timm_key_pattern(batch_norm)] = f"backbone.model.{layer}.normalization."
    return key_mapping


def _timm_key_pattern(timm_name: str) -> str:
    return f"backbone.conv_encoder.model.{timm_name}.".replace(".", r"\.")
