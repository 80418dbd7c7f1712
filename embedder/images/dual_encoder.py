"""Runs a dual encoder such as CLIP or SigLIP, which embeds photos and sentences in the same space."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch.nn.functional import normalize, pad

# In transformers 5.15, importing this class from the top of the package requires torchvision, which it does not need.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from capcritic.embedder.images.files import limit_aspect_ratio
from capcritic.embedder.precision import FrozenModel
from capcritic.embedder.pretrained import load_pretrained_component, load_weights, model_fingerprint, vocabulary_digest
from capcritic.embedder.serving.models import Vectors

_BATCH_SIZE = {"cpu": 8, "cuda": 128}
# A model with no learned bias, such as CLIP, gets a logit of 0 at this cosine. That is roughly where its true captions
# separate from the wrong ones.
_ZERO_LOGIT_COSINE = 0.25
_REQUIRED_MODEL_ATTRIBUTES = ("get_image_features", "get_text_features", "logit_scale")
_PROCESSOR_KEYS_IN_FINGERPRINT = ("size", "crop_size", "do_center_crop", "resample", "image_mean", "image_std")


class DualEncoder(FrozenModel):
    """Embeds sentences and photos, so that the model's logit for a pair is `sentence @ photo + photo[-1]`.

    A sentence's row is its unit vector, followed by 0. A photo's row is its unit vector times the logit scale, followed
    by the logit bias.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        config = load_pretrained_component(transformers.AutoConfig, name)
        self.model: Any = load_weights(transformers.AutoModel, name, config)
        if not all(hasattr(self.model, attribute) for attribute in _REQUIRED_MODEL_ATTRIBUTES):
            raise ValueError(f"a {config.model_type} model does not match photos with text, as CLIP and SigLIP do")

        self._tokenizer: Any = load_pretrained_component(transformers.AutoTokenizer, name, padding_side="right")
        self._processor: Any = load_pretrained_component(AutoImageProcessor, name, backend="pil")
        self._max_tokens = min(config.text_config.max_position_embeddings, self._tokenizer.model_max_length)
        # SigLIP was trained on text that is padded to a fixed length, with no attention mask, and it pools the last
        # position.
        self._needs_fixed_length = config.model_type.startswith("siglip")
        self.eval()

    @torch.inference_mode()
    def encode(self, inputs: Sequence[str | Image]) -> Vectors:
        """Returns a row for each input. Sentences and photos may be mixed."""
        texts = {index: text for index, text in enumerate(inputs) if isinstance(text, str)}
        photos = {index: photo for index, photo in enumerate(inputs) if not isinstance(photo, str)}

        rows = self._encode_in_batches(self._encode_texts, texts)
        rows |= self._encode_in_batches(self._encode_photos, photos)
        return np.array([rows[index] for index in range(len(inputs))])

    def digest(self) -> str:
        processor_config = self._processor.to_dict()
        preprocessing = [processor_config.get(key) for key in _PROCESSOR_KEYS_IN_FINGERPRINT]
        return model_fingerprint(self.model, f"{preprocessing} {self._max_tokens} {vocabulary_digest(self._tokenizer)}")

    def _encode_in_batches(
        self, encode_batch: Callable[[list[Any]], Vectors], inputs_by_index: dict[int, Any]
    ) -> dict[int, Vectors]:
        # The shape of a batch changes the last bit of a sum, and int8 quantization would amplify that.
        batch_size = 1 if self.precision == "int8" else _BATCH_SIZE[self.device.type]
        indices = list(inputs_by_index)

        rows: dict[int, Vectors] = {}
        for start in range(0, len(indices), batch_size):
            batch_indices = indices[start : start + batch_size]
            batch_rows = encode_batch([inputs_by_index[index] for index in batch_indices])
            rows.update(zip(batch_indices, batch_rows, strict=True))
        return rows

    def _encode_texts(self, texts: list[str]) -> Vectors:
        """Returns a row for each text. A long text's vector is the normalized sum of its chunks' unit vectors."""
        chunks_by_text = [self._tokenize_in_chunks(text) for text in texts]
        padding = {"padding": "max_length", "max_length": self._max_tokens} if self._needs_fixed_length else {}
        tokens = self._tokenizer.pad(
            {"input_ids": list(chain.from_iterable(chunks_by_text))},
            return_tensors="pt",
            return_attention_mask=not self._needs_fixed_length,
            verbose=False,
            **padding,
        )

        output = self.model.get_text_features(**tokens.to(self.device))
        chunk_vectors = normalize(output.pooler_output.float())

        chunk_counts = [len(chunks) for chunks in chunks_by_text]
        sums = [vectors.sum(0) for vectors in chunk_vectors.split(chunk_counts)]
        text_vectors = normalize(torch.stack(sums))
        return pad(text_vectors, (0, 1)).cpu().numpy()

    def _tokenize_in_chunks(self, text: str) -> list[list[int]]:
        """Returns a text's token ids, as one chunk if they fit in the model.

        A longer text is halved until every chunk fits.
        """
        token_ids = self._tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
        if len(token_ids) <= self._max_tokens:
            return [token_ids]

        middle = len(text) // 2
        last_space = text.rfind(" ", len(text) // 4, middle + 1)
        cut = last_space if last_space > 0 else middle
        return self._tokenize_in_chunks(text[:cut]) + self._tokenize_in_chunks(text[cut:])

    def _encode_photos(self, photos: list[Image]) -> Vectors:
        photos = [limit_aspect_ratio(photo) for photo in photos]
        pixels = self._processor(photos, return_tensors="pt").to(self.device, self.model.dtype)
        vectors = normalize(self.model.get_image_features(**pixels).pooler_output.float())

        scale = self.model.logit_scale.float().exp().item()
        bias = self.model.logit_bias.item() if hasattr(self.model, "logit_bias") else -scale * _ZERO_LOGIT_COSINE
        return pad(scale * vectors, (0, 1), value=bias).cpu().numpy()


class TruncatingDualEncoder(DualEncoder):
    """A `DualEncoder` that truncates a long text, instead of embedding it in chunks."""

    def digest(self) -> str:
        return hashlib.sha256(f"{super().digest()} cut".encode()).hexdigest()

    def _tokenize_in_chunks(self, text: str) -> list[list[int]]:
        tokens = self._tokenizer(text, split_special_tokens=True, truncation=True, max_length=self._max_tokens)
        return [tokens["input_ids"]]
