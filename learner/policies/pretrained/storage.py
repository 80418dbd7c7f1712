"""A transformers model as two halves, one for images and one for text: loading them, and saving them whole."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder
from capcritic.embedder.pretrained import fingerprint_of, load_part, load_weights, loading, quiet
from capcritic.learner.policies.pretrained.families import GivenOutput, family_of
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.pretrained.text_half import PretrainedCaptioner
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import DecodingSettings, ModelSettings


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


def load_halves(name: str, settings: ModelSettings) -> tuple[PretrainedCaptioner, ImageTower]:
    with loading(f"'{name}'", "a captioner"):
        kind = family_of(name)
        assert kind is not None
        if settings.lora_rank or settings.image_options:
            raise ValueError("model.lora_rank and model.image_options are for chat models, and it is none")
        processor = load_part(transformers.AutoImageProcessor, name)
        pieces = load_part(transformers.AutoTokenizer, name)
        if len(pieces) <= len(pieces.all_special_ids):  # What transformers makes up when the files are missing.
            raise ValueError("it has no tokenizer. Save one into its folder with save_pretrained")
        family = kind(load_weights(getattr(transformers, kind.class_name), name, None))

        size, (start, end) = len(family.decoder.get_output_embeddings().weight), family.start_and_end(pieces)
        if start is None or end is None:
            raise ValueError("its generation configuration needs a decoder_start_token_id and an eos_token_id")
        if max(len(pieces) - 1, start, end) >= size:
            raise ValueError(f"its tokenizer has ids beyond the model's {size:,}. Call resize_token_embeddings")
        tower = ImageTower(family.model.get_submodule(kind.tower), processor)
        family.model.set_submodule(kind.tower, GivenOutput())
        vocabulary = SubwordVocabulary(pieces, size, start, end, settings.prompt, settings.tokenizer)
        captioner = PretrainedCaptioner(family, vocabulary, tower.feature_shape[-1]).eval()
        _require_a_working_cache(captioner, tower)
    return captioner, tower


@torch.no_grad()
def _require_a_working_cache(captioner: PretrainedCaptioner, tower: ImageTower) -> None:
    """Any language model can be a decoder. With one that fails this, RL would train what it did not sample."""
    state = captioner.encode({"grid": torch.randn(1, *tower.feature_shape)})
    inputs = torch.tensor([[END, END + 1, END + 2]])
    for tokens, expected in zip(inputs.T, captioner(state, inputs, inputs >= 0), strict=True):
        logits, state = captioner.step(state, tokens)
        if not torch.allclose(logits[0].softmax(0), expected.softmax(0), rtol=0.01, atol=1e-7):
            raise ValueError("its decoder gives other probabilities token by token than for a whole caption")


def generation_defaults(vocabulary: SubwordVocabulary, decoding: DecodingSettings, **more: int) -> Any:
    """The decoding that the model was validated with, for transformers' `generate`."""
    padding = vocabulary.hf_tokenizer.pad_token_id
    return transformers.GenerationConfig(
        eos_token_id=vocabulary.end_id,
        pad_token_id=vocabulary.end_id if padding is None else padding,
        suppress_tokens=vocabulary.banned_ids or None,
        min_new_tokens=decoding.min_length,
        max_new_tokens=decoding.max_length,
        num_beams=decoding.beam,
        no_repeat_ngram_size=decoding.no_repeat or None,
        length_penalty=0.0 if decoding.beam > 1 else None,
        **more,
    )


def save_whole(captioner: PretrainedCaptioner, tower: ImageTower, decoding: DecodingSettings, folder: Path) -> None:
    model, place, vocabulary = captioner.model, captioner.family.tower, captioner.vocabulary
    start = vocabulary.prompt_ids[0]
    model.generation_config = generation_defaults(
        vocabulary, decoding, bos_token_id=start, decoder_start_token_id=start
    )
    model.set_submodule(place, tower.backbone)
    try:
        with quiet():
            for part in (model, vocabulary.hf_tokenizer, tower.processor):
                part.save_pretrained(folder)
    finally:
        model.set_submodule(place, GivenOutput())
