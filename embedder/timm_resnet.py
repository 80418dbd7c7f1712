"""DETR's published weights name a timm ResNet. This loads them into transformers' own, so timm is not needed."""

from typing import Any

import transformers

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
