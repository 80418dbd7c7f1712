"""A model of CLIP's family, which puts photos and sentences in one space."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import nn
from torch.nn.functional import normalize

# In transformers 5.15, the name at the top of the package asks for torchvision, which this class does not need.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from capcritic.embedder.precision import FrozenModel
from capcritic.embedder.pretrained import fingerprint_of, load_part, load_weights, vocabulary_digest
from capcritic.embedder.serving.models import Vectors

_AT_ONCE = {"cpu": 8, "cuda": 128}
# For a model that has learned no bias, such as CLIP: about where its true captions part from the wrong ones.
_EVEN_COSINE = 0.25
# A processor scales the short side up before it crops, so a thin strip would become a vast picture.
_MOST_ASPECT = 20


class TwoTowers(FrozenModel):
    """A sentence's row is its unit vector and a 0. A photo's is its own, times the model's scale, and the bias."""

    def __init__(self, name: str) -> None:
        super().__init__()
        config = load_part(transformers.AutoConfig, name)
        self.model: Any = load_weights(transformers.AutoModel, name, config)
        if not all(hasattr(self.model, each) for each in ("get_image_features", "get_text_features", "logit_scale")):
            raise ValueError(f"a {config.model_type} model does not match photos with text, as CLIP and SigLIP do")
        self._tokenizer: Any = load_part(transformers.AutoTokenizer, name, padding_side="right")
        self._processor: Any = load_part(AutoImageProcessor, name, backend="pil")
        self._max_tokens = min(config.text_config.max_position_embeddings, self._tokenizer.model_max_length)
        # SigLIP was trained on text that is padded to one length, with no mask, and reads its last position.
        self._reads_padding = config.model_type.startswith("siglip")
        self.eval()

    @torch.inference_mode()
    def encode(self, inputs: Sequence[str | Image]) -> Vectors:
        found: dict[int, Vectors] = {}
        # A batch's shape moves a sum by its last bit, and rounding to int8 would make much of that.
        size = 1 if self.precision == "int8" else _AT_ONCE[self.device.type]
        for is_text, encode in ((True, self._sentences), (False, self._photos)):
            rows = [row for row, each in enumerate(inputs) if isinstance(each, str) == is_text]
            for part in (rows[start : start + size] for start in range(0, len(rows), size)):
                found |= zip(part, encode([inputs[row] for row in part]), strict=True)
        return np.array([found[row] for row in range(len(inputs))])

    def digest(self) -> str:
        usage = ("size", "crop_size", "do_center_crop", "resample", "image_mean", "image_std")
        pixels = [self._processor.to_dict().get(key) for key in usage]
        return fingerprint_of(self.model, f"{pixels} {self._max_tokens} {vocabulary_digest(self._tokenizer)}")

    def _sentences(self, texts: list[Any]) -> Vectors:
        parts = [self._readable_parts(text) for text in texts]
        padding = {"padding": "max_length", "max_length": self._max_tokens} if self._reads_padding else {}
        options = {"return_tensors": "pt", "return_attention_mask": not self._reads_padding, "verbose": False}
        tokens = self._tokenizer.pad({"input_ids": [ids for own in parts for ids in own]}, **padding, **options)
        vectors = normalize(self.model.get_text_features(**tokens.to(self.device)).pooler_output.float())
        whole = normalize(torch.stack([own.sum(0) for own in vectors.split([*map(len, parts)])]))
        return nn.functional.pad(whole, (0, 1)).cpu().numpy()

    def _readable_parts(self, text: str) -> list[list[int]]:
        """The text's tokens, or if they are more than the model reads, those of its halves."""
        ids = self._tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
        if len(ids) <= self._max_tokens:
            return [ids]
        middle = max(text.rfind(" ", len(text) // 4, len(text) // 2 + 1), 0) or len(text) // 2
        return [*self._readable_parts(text[:middle]), *self._readable_parts(text[middle:])]

    def _photos(self, photos: list[Any]) -> Vectors:
        sizes = ([min(side, _MOST_ASPECT * min(photo.size)) for side in photo.size] for photo in photos)
        photos = [photo.resize(size) for photo, size in zip(photos, sizes, strict=True)]
        pixels = self._processor(photos, return_tensors="pt").to(self.device, self.model.dtype)
        vectors = normalize(self.model.get_image_features(**pixels).pooler_output.float())
        scale = self.model.logit_scale.float().exp().item()
        bias = self.model.logit_bias.item() if hasattr(self.model, "logit_bias") else -scale * _EVEN_COSINE
        return nn.functional.pad(scale * vectors, (0, 1), value=bias).cpu().numpy()


class CuttingTowers(TwoTowers):
    def digest(self) -> str:
        return hashlib.sha256(f"{super().digest()} cut".encode()).hexdigest()

    def _readable_parts(self, text: str) -> list[list[int]]:
        cut = {"truncation": True, "max_length": self._max_tokens}
        return [self._tokenizer(text, split_special_tokens=True, **cut)["input_ids"]]
