"""The text decoder of a transformers model, wrapped as a `Captioner`.

It never calls `generate`, so the model's generation defaults, such as top-k, do not affect what is sampled.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch import Tensor

from capcritic.learner.policies.captioner import Captioner, Features, State, repeat_rows, row_count
from capcritic.learner.policies.pretrained.families import Family
from capcritic.learner.policies.pretrained.packing import Packing
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.vocabulary import END


class TransformersCaptioner(Captioner):
    """The base class of the captioners that wrap a transformers model, with or without a chat template."""

    parallel_forward = True
    standardizes = False
    evaluation_beams = 48  # Each beam has its own keys and values for every patch of its image: 42 MB in BLIP.
    vocabulary: SubwordVocabulary
    _swapped_columns: Tensor

    def __init__(self, model: Any, vocabulary: SubwordVocabulary, inputs: Mapping[str, int]) -> None:
        super().__init__(vocabulary, inputs)
        self.model = model
        # This is kept on the device, since sending it there for each token would make the host wait.
        self.register_buffer("_swapped_columns", torch.tensor([END, vocabulary.end_id]), persistent=False)

    def swap_end_logits(self, logits: Tensor) -> Tensor:
        """Reorders the model's logits from its ids to our tokens, by swapping its end id's column with `END`'s."""
        if self.vocabulary.end_id == END:
            return logits
        columns = self._swapped_columns
        return logits.index_copy(1, columns, logits.index_select(1, columns.flip(0)))

    def _to_model_ids(self, tokens: Tensor) -> Tensor:
        end_id = self.vocabulary.end_id
        return tokens.masked_fill(tokens == END, end_id).masked_fill(tokens == end_id, END)


class PretrainedCaptioner(TransformersCaptioner):
    """A captioner for the models that have no chat template, and that give every photo the same number of tokens.

    The state holds the image's features under "image", and the tensors of the KV cache under names like "self_keys0".
    """

    _prompt_ids: Tensor

    def __init__(self, family: Family, vocabulary: SubwordVocabulary, feature_size: int) -> None:
        super().__init__(family.model, vocabulary, {"grid": feature_size})
        self.family = family
        self.register_buffer("_prompt_ids", torch.tensor(vocabulary.prompt_ids), persistent=False)
        max_positions = getattr(family.decoder.config.get_text_config(), "max_position_embeddings", math.inf)
        self.max_caption_tokens = max_positions + 1 - len(vocabulary.prompt_ids)

    def encode(self, features: Features) -> State:
        return {"image": self.family.project_image(features["grid"])}

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        length = int(mask.sum(1).max())
        unpadded_positions = mask[:, :length].flatten().nonzero()[:, 0]
        logits, _ = self._run_decoder(state, inputs[:, :length], unpadded_positions)
        return logits

    def forward_samples(self, state: State, inputs: Tensor, mask: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        image_count = row_count(state)
        packing = Packing.find(mask, prefixes, image_count)

        # The prompt, and with it the image's keys and values, are computed once for all of an image's captions.
        first_logits, state = self.step(state, inputs[:image_count, 0])
        if packing.longest == 1:
            return first_logits, packing.token_rows

        decoder = self.family.decoder
        state_by_caption = repeat_rows(self, state, len(inputs) // image_count)
        with packing.applied_to(decoder, decoder.get_output_embeddings()):
            later_logits, _ = self._run_decoder(state_by_caption, inputs[:, 1 : packing.longest], packing.computed)
        return torch.cat([first_logits, later_logits]), packing.token_rows

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self._run_decoder(state, tokens[:, None], None)

    def _run_decoder(self, state: State, inputs: Tensor, logit_positions: Tensor | None) -> tuple[Tensor, State]:
        """Reads `inputs` [rows, length] after the tokens in `state`, and returns logits and the new state.

        The logits are those after `inputs.flatten()[logit_positions]`, or after every input if that is None. Padding
        comes last, where no real token can attend to it, so it needs no attention mask.
        """
        ids = self._to_model_ids(inputs)
        is_first_call = "self_keys0" not in state
        if is_first_call:  # The first input stands for the start, so the prompt takes its place.
            ids = torch.cat([self._prompt_ids.expand(len(ids), -1), ids[:, 1:]], dim=1)

        cache = _build_cache(state, "self")
        if self.family.cross_attends:
            cache = transformers.EncoderDecoderCache(cache, _build_cache(state, "cross"))
        with self._limit_output_layer(inputs.shape[1], logit_positions):
            logits = self.family.run_decoder(ids, state["image"], cache)[0]
        return self.swap_end_logits(logits), state | _cache_to_state(cache)

    def _limit_output_layer(self, length: int, logit_positions: Tensor | None) -> AbstractContextManager[Any]:
        """Makes the output layer run only on each row's last `length` positions, or on `logit_positions` among those.

        The output layer is the largest, and no loss has a term for the image, the prompt or padding.
        """

        def select_positions(_: object, arguments: tuple[Tensor]) -> Tensor:
            hidden = arguments[0][:, -length:].flatten(0, 1)
            if logit_positions is not None:
                hidden = hidden.index_select(0, logit_positions)
            return hidden[None]

        return self.family.decoder.get_output_embeddings().register_forward_pre_hook(select_positions)


def _build_cache(state: State, attention: str) -> Any:
    """Returns a transformers KV cache with the state's tensors for `attention`, which is "self" or "cross"."""
    cache: Any = transformers.DynamicCache()
    index = 0
    while f"{attention}_keys{index}" in state:
        keys = state[f"{attention}_keys{index}"]
        values = state[f"{attention}_values{index}"]
        # `update` copies what it is given, so it only creates an empty layer, and the tensors are then put in.
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys = keys
        cache.layers[index].values = values
        index += 1
    return cache


def _cache_to_state(cache: Any) -> State:
    """Returns the tensors of a transformers KV cache, under the names that `_build_cache` reads."""
    if isinstance(cache, transformers.EncoderDecoderCache):
        caches: dict[str, Any] = {"self": cache.self_attention_cache, "cross": cache.cross_attention_cache}
    else:
        caches = {"self": cache}

    state = {}
    for attention, attention_cache in caches.items():
        for index, layer in enumerate(attention_cache.layers):
            state[f"{attention}_keys{index}"] = layer.keys
            state[f"{attention}_values{index}"] = layer.values
    return state
