"""Estimates the memory that a chat model needs for a part of a batch, from trial passes over a few tokens.

The costs are measured, because the families differ too much for one formula: they have sliding windows, recurrent
layers, shared keys and mixtures of experts.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from capcritic.embedder.devices import autocast
from capcritic.learner.policies.pretrained.checkpointing import decoder_layers

TOKENS_PER_LOGITS_CHUNK = 256
"""The number of positions whose logits exist at one time, in teacher forcing."""

# Recurrent layers work in blocks of 64 tokens, so the trials must differ by a whole block.
_TRIAL_TOKENS = 64
_FLOAT_BYTES = 4
# The number of tensors as large as the logits that exist at once: in the softmax, and in sampling or the gradient.
_LOGITS_FACTOR = 6
# The number of tensors as wide as the widest layer that exist at once, in a pass without a gradient.
_ACTIVATION_FACTOR = 5
# A caption's keys and values exist as its copy of the prompt's, as the extended cache, and as a gradient.
_CACHE_FACTOR = 3
# A recomputed layer has its activations and their gradients, and it may be larger than the average layer.
_RECOMPUTED_LAYER_FACTOR = 3
# Eager attention keeps the scores of each head before and after the softmax, and capped.
_EAGER_SCORE_FACTOR = 3


@dataclass(frozen=True)
class BatchSize:
    """The size of a part of a batch."""

    images: int
    copies: int
    """The number of captions of each image."""
    prompt_length: int
    caption_length: int

    @property
    def caption_count(self) -> int:
        return self.images * self.copies

    @property
    def context_length(self) -> int:
        return self.prompt_length + self.caption_length

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads. A prompt is read once for all of its image's captions."""
        return self.images * self.prompt_length + self.caption_count * self.caption_length


class MemoryCosts:
    """The bytes that one transformers model needs beside its weights, on its current device."""

    def __init__(self, model: Any) -> None:
        self._model = model
        decoder = model.get_decoder()
        self._layer_count = max(len(decoder_layers(decoder)), 1)
        self._widest_layer = max(layer.out_features for layer in decoder.modules() if isinstance(layer, nn.Linear))

        vocabulary_size, hidden_size = model.get_output_embeddings().weight.shape
        self._logits_bytes = vocabulary_size * _FLOAT_BYTES
        self._hidden_bytes = hidden_size * _FLOAT_BYTES

        config = decoder.config
        is_eager = config._attn_implementation == "eager"
        # Fused attention keeps only its mask.
        self._score_bytes = _FLOAT_BYTES * (_EAGER_SCORE_FACTOR * config.num_attention_heads if is_eager else 1)

        with torch.no_grad():
            self._cache_bytes_per_token, self._cache_bytes_per_row = _cache_bytes(self._trial_pass(2).cache)

    def decoding_bytes(self, size: BatchSize) -> int:
        """Returns the peak of reading the prompts, and of decoding the captions from them."""
        prompt_tokens = size.images * size.prompt_length
        activations_per_token = _ACTIVATION_FACTOR * self._widest_layer * _FLOAT_BYTES
        scores_per_token = size.prompt_length * self._score_bytes
        prompts = prompt_tokens * (self._cache_bytes_per_token + activations_per_token + scores_per_token)

        cache = size.context_length * self._cache_bytes_per_token + 2 * self._cache_bytes_per_row
        return prompts + size.caption_count * (cache + _LOGITS_FACTOR * self._logits_bytes)

    def training_bytes(self, size: BatchSize, is_checkpointed: bool) -> int:
        """Returns the peak of a forward and a backward pass."""
        cache = size.context_length * self._cache_bytes_per_token + self._cache_bytes_per_row
        caches = _CACHE_FACTOR * size.caption_count * cache
        logits_chunk = _LOGITS_FACTOR * TOKENS_PER_LOGITS_CHUNK * self._logits_bytes

        # Attention with a mask repeats the keys and values for each query head.
        repeated_keys = size.caption_count * size.context_length * 2 * self._hidden_bytes
        per_token = self._saved_bytes_per_token // self._layer_count + size.context_length * self._score_bytes
        one_layer = size.tokens * per_token + repeated_keys

        if is_checkpointed:
            layer_inputs = self._layer_count * size.tokens * self._hidden_bytes
            kept = layer_inputs + _RECOMPUTED_LAYER_FACTOR * one_layer
        else:
            log_probs = size.caption_count * size.caption_length * self._logits_bytes
            kept = self._layer_count * one_layer + log_probs
        return kept + caches + logits_chunk

    @cached_property
    def _saved_bytes_per_token(self) -> int:
        """What autograd keeps for one token, over all layers. The weights cancel out in the difference."""
        return (self._saved_bytes(2 * _TRIAL_TOKENS) - self._saved_bytes(_TRIAL_TOKENS)) // _TRIAL_TOKENS

    def _saved_bytes(self, token_count: int) -> int:
        storages = {}

        def record(tensor: Tensor) -> None:
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record, lambda nothing: nothing):
            self._trial_pass(token_count)
        return sum(storage.nbytes() for storage in storages.values())

    def _trial_pass(self, token_count: int) -> Any:
        device = self._model.device
        positions = torch.arange(token_count, device=device)[None]
        # Dropout must not use up the step's random numbers, or a resumed run would differ from an unbroken one.
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), autocast(device):
            return self._model.get_decoder()(
                input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=True
            )


def _cache_bytes(cache: Any) -> tuple[int, int]:
    """Returns the bytes that one row of the cache takes for each token, and those that it takes at any length."""
    per_token = 0
    per_row = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            per_token += layer.keys[:, :, :1].nbytes + layer.values[:, :, :1].nbytes
        for name in ("conv_states", "recurrent_states"):
            per_row += sum(state.nbytes for state in getattr(layer, name, {}).values() if state is not None)
    return per_token, per_row
