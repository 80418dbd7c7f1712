"""The image half of a transformers model, with that model's own image processor."""

from typing import Any

from PIL import Image
from torch import Tensor, nn

from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder
from capcritic.embedder.pretrained import fingerprint_of


class ImageTower(ImageEncoder):
    def __init__(self, backbone: nn.Module, processor: Any) -> None:
        self.processor = processor
        if self.pixels(Image.new("RGB", (64, 96))).shape != self.pixels(Image.new("RGB", (96, 64))).shape:
            raise ValueError("its image processor does not give every photo the same size")
        super().__init__(backbone, EncoderDescription(kind="grid", preprocessing=None))

    def pixels(self, image: Image.Image) -> Tensor:
        return self.processor(image, return_tensors="pt", input_data_format="channels_last")["pixel_values"][0]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.backbone(pixel_values=pixels).last_hidden_state

    def fingerprint(self) -> str:
        return fingerprint_of(self.backbone, self.processor.to_json_string())
