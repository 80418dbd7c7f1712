"""Loads an image-to-text model as a captioner and a vision tower, and saves the two as one transformers model again."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder
from capcritic.embedder.pretrained import (
    load_weights,
    loading_model,
    model_fingerprint,
    silence_transformers,
)
from capcritic.learner.policies.pretrained.families import Family, PassThroughTower, Processors, detect_family
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.pretrained.text_decoder import PretrainedCaptioner
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import DecodingSettings, ModelSettings


class ImageTower(ImageEncoder):
    """An image-to-text model's vision tower and image processor, wrapped as an `ImageEncoder`."""

    def __init__(self, backbone: nn.Module, processors: Processors) -> None:
        self.processor = processors.image_processor
        self.processors_to_save = processors.to_save
        portrait = self.pixels(Image.new("RGB", (64, 96)))
        landscape = self.pixels(Image.new("RGB", (96, 64)))
        if portrait.shape != landscape.shape:
            raise ValueError("its image processor does not give every photo the same size")
        super().__init__(backbone, EncoderDescription(kind="grid", preprocessing=None))

    def pixels(self, image: Image.Image) -> Tensor:
        return self.processor(image, return_tensors="pt", input_data_format="channels_last")["pixel_values"][0]

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.backbone(pixels).last_hidden_state
        if features.ndim == 4:  # Florence-2 gives [images, size, height, width].
            return features.flatten(2).transpose(1, 2)
        return features

    def fingerprint(self) -> str:
        return model_fingerprint(self.backbone, self.processor.to_json_string())


def load_captioner_and_tower(name: str, settings: ModelSettings) -> tuple[PretrainedCaptioner, ImageTower]:
    """Loads a model that is not a chat model, and takes its vision tower out, so that its features can be cached."""
    with loading_model(f"'{name}'", "a captioner"):
        family_class = detect_family(name)
        assert family_class is not None
        if settings.has_chat_settings:
            raise ValueError(
                "model.lora_rank, image_tokens, image_options and generation_prompt are for chat models, and it is none"
            )

        family = family_class(load_weights(getattr(transformers, family_class.class_name), name, None))
        processors = family.load_processors(name)
        hf_tokenizer = processors.hf_tokenizer
        # If the tokenizer's files are missing, transformers makes one up that has only special tokens.
        if len(hf_tokenizer) <= len(hf_tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer. Save one into its folder with save_pretrained")
        vocabulary = _build_vocabulary(family, hf_tokenizer, settings)

        tower = ImageTower(family.model.get_submodule(family.tower_path), processors)
        family.model.set_submodule(family.tower_path, PassThroughTower())
        captioner = PretrainedCaptioner(family, vocabulary, feature_size=tower.feature_shape[-1]).eval()
        _check_kv_cache(captioner, tower)
    return captioner, tower


def _build_vocabulary(family: Family, hf_tokenizer: Any, settings: ModelSettings) -> SubwordVocabulary:
    """Returns the model's vocabulary. Raises `ValueError` if the tokenizer does not fit the model."""
    size = len(family.decoder.get_output_embeddings().weight)
    start_id, end_id = family.start_and_end_ids(hf_tokenizer)
    if start_id is None or end_id is None:
        raise ValueError("its generation configuration needs a decoder_start_token_id and an eos_token_id")
    if max(len(hf_tokenizer) - 1, start_id, end_id) >= size:
        raise ValueError(f"its tokenizer has ids beyond the model's {size:,}. Call resize_token_embeddings")

    caption_start = family.caption_start(settings.prompt)
    return SubwordVocabulary(
        hf_tokenizer,
        size,
        start_id=start_id,
        end_id=end_id,
        prompt=caption_start.text,
        tokenizer=settings.tokenizer,
        forced_id=caption_start.forced_id,
    )


@torch.no_grad()
def _check_kv_cache(captioner: PretrainedCaptioner, tower: ImageTower) -> None:
    """Raises `ValueError` if decoding token by token disagrees with teacher forcing.

    Any language model can be a decoder, and with one that fails this, RL would not train the policy that it sampled.
    """
    state = captioner.encode({"grid": torch.randn(1, *tower.feature_shape)})
    inputs = torch.tensor([[END, END + 1, END + 2]])
    forced_logits = captioner(state, inputs, torch.ones_like(inputs, dtype=torch.bool))
    for tokens, expected in zip(inputs.T, forced_logits, strict=True):
        logits, state = captioner.step(state, tokens)
        if not torch.allclose(logits[0].softmax(0), expected.softmax(0), rtol=0.01, atol=1e-7):
            raise ValueError("its decoder gives other probabilities token by token than for a whole caption")


def build_generation_config(vocabulary: SubwordVocabulary, decoding: DecodingSettings, **token_ids: int) -> Any:
    """Returns a `GenerationConfig` with which transformers' `generate` decodes as the model was validated."""
    pad_id = vocabulary.hf_tokenizer.pad_token_id
    forced_count = int(vocabulary.forced_id is not None)
    return transformers.GenerationConfig(
        forced_bos_token_id=vocabulary.forced_id,
        eos_token_id=vocabulary.end_id,
        pad_token_id=vocabulary.end_id if pad_id is None else pad_id,
        suppress_tokens=vocabulary.banned_ids or None,
        min_new_tokens=decoding.min_length + forced_count,
        max_new_tokens=decoding.max_length + forced_count,
        num_beams=decoding.beam,
        no_repeat_ngram_size=decoding.no_repeat or None,
        length_penalty=0.0 if decoding.beam > 1 else None,
        **token_ids,
    )


def save_full_model(
    captioner: PretrainedCaptioner, tower: ImageTower, decoding: DecodingSettings, folder: Path
) -> None:
    """Saves the model with its vision tower, tokenizer and image processor, so that transformers alone can load it."""
    model = captioner.model
    vocabulary = captioner.vocabulary
    start_id = vocabulary.prompt_ids[0]
    model.generation_config = build_generation_config(
        vocabulary, decoding, bos_token_id=start_id, decoder_start_token_id=start_id
    )

    tower_path = captioner.family.tower_path
    model.set_submodule(tower_path, tower.backbone)
    try:
        with silence_transformers():
            for component in (model, *tower.processors_to_save):
                component.save_pretrained(folder)
    finally:
        model.set_submodule(tower_path, PassThroughTower())
