"""A chat model's language model, wrapped as a `Captioner`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from capcritic.embedder.chat_models import copy_cache, prefill
from capcritic.learner.policies.captioner import Features, State, repeat_rows, row_count
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.large_captioner import LargeCaptioner, Part
from capcritic.learner.policies.pretrained.chat_vision import build_model_inputs, prompt_lengths, select_photos
from capcritic.learner.policies.pretrained.checkpointing import checkpointed_layers, replaced_forward
from capcritic.learner.policies.pretrained.device_limits import DeviceLimits
from capcritic.learner.policies.pretrained.memory_costs import TOKENS_PER_LOGITS_CHUNK, BatchSize, MemoryCosts
from capcritic.learner.policies.pretrained.memory_plan import PartIndices, plan_decoding, plan_training
from capcritic.learner.policies.pretrained.merged_adapter import merged_adapter, merged_bytes
from capcritic.learner.policies.pretrained.packing import Packing, prefix_ids
from capcritic.learner.policies.pretrained.preallocated_cache import preallocate, select_rows_in_place
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.pretrained.text_decoder import TransformersCaptioner


class _ChatState(State):
    """A state that also holds the model's own cache object.

    That object is kept as it is, since a layer of it may hold keys and values, a sliding window of them, or a recurrent
    state. The tensors are:

    - "position" [rows]: the position id of each row's next token;
    - "mask" [rows, tokens so far]: the attention mask, only if the prompts needed padding;
    - "hidden" [rows, size]: the last layer's output at the end of the prompt, only until the first step.
    """

    def __init__(self, cache: Any, is_preallocated: bool = False, **tensors: Tensor | None) -> None:
        super().__init__({name: tensor for name, tensor in tensors.items() if tensor is not None})
        self.cache = cache
        self.is_preallocated = is_preallocated
        """Whether the cache belongs to one decoding loop, and so can be changed in place."""


class ChatCaptioner(TransformersCaptioner, LargeCaptioner):
    """A captioner for chat models. `encode` runs the prefill: it reads a photo's prompt once, for all its captions."""

    def __init__(self, model: Any, vocabulary: SubwordVocabulary) -> None:
        embedding_size = model.get_input_embeddings().weight.shape[1]
        super().__init__(model, vocabulary, {"pooled": embedding_size})
        self._costs_by_device: dict[torch.device, MemoryCosts] = {}
        self._output_class: Any = None
        """The class of what the model's body returns, which differs by family. The first prefill finds it."""

    # Decoding

    def encode(self, features: Features) -> State:
        return self._prefill(features, is_checkpointed=False)

    def for_decoding(self) -> AbstractContextManager[None]:
        if merged_bytes(self.model) > self._limits(is_training=False).budget_bytes:
            return nullcontext()
        return merged_adapter(self.model)

    def start_decoding(self, state: State, max_rows: int, max_length: int) -> State:
        assert isinstance(state, _ChatState)
        if torch.is_grad_enabled():  # The backward pass would need the keys as they were at each step.
            return state
        return _ChatState(preallocate(state.cache, max_rows, max_length), is_preallocated=True, **state)

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        assert isinstance(state, _ChatState)
        if "hidden" in state:  # On the first step, `tokens` is ignored and the logits come from the prefill.
            new_state = _ChatState(
                state.cache, state.is_preallocated, position=state["position"], mask=state.get("mask")
            )
            return self._logits(state["hidden"]), new_state

        cache = state.cache if state.is_preallocated else copy_cache(state.cache)
        hidden, mask = self._forward_with_cache(state, cache, tokens[:, None])
        new_state = _ChatState(cache, state.is_preallocated, position=state["position"] + 1, mask=mask)
        return self._logits(hidden[:, 0]), new_state

    def select(self, state: State, rows: Tensor) -> State:
        assert isinstance(state, _ChatState)
        if state.is_preallocated:
            cache = state.cache
            select_rows_in_place(cache, rows)
        else:
            cache = copy_cache(state.cache)
            cache.reorder_cache(rows)
        return _ChatState(cache, state.is_preallocated, **super().select(state, rows))

    # Teacher forcing

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        next_tokens = pad(inputs[:, 1:], (0, 1))
        return self._logits(self._hidden_before_each_token(state, next_tokens, mask, is_checkpointed=False))

    def next_token_log_probs(
        self, part: Part, captions: Captions, next_tokens: Tensor, normalize: Callable[[Tensor], Tensor]
    ) -> Tensor:
        mask = captions.mask
        is_checkpointed = part.is_checkpointed and torch.is_grad_enabled()
        state = self._prefill(part.features, is_checkpointed)
        hidden = self._hidden_before_each_token(state, captions.tokens, mask, is_checkpointed)

        def chunk_log_probs(hidden_chunk: Tensor, tokens: Tensor) -> Tensor:
            return normalize(self._logits(hidden_chunk)).gather(1, tokens)

        token_chunks = next_tokens[mask].split(TOKENS_PER_LOGITS_CHUNK)
        chunks = []
        for hidden_chunk, tokens in zip(hidden.split(TOKENS_PER_LOGITS_CHUNK), token_chunks, strict=True):
            if is_checkpointed:
                chunks.append(checkpoint(chunk_log_probs, hidden_chunk, tokens, use_reentrant=False))
            else:
                chunks.append(chunk_log_probs(hidden_chunk, tokens))

        log_probs = torch.cat(chunks)
        return log_probs.new_zeros(next_tokens.shape).masked_scatter(mask[:, :, None], log_probs)

    def _hidden_before_each_token(self, state: State, tokens: Tensor, mask: Tensor, is_checkpointed: bool) -> Tensor:
        """Returns the last layer's output from which each of `tokens[mask]` is predicted.

        `state` is from the prompts, and has one row for each image, however many captions an image has.
        """
        image_count = row_count(state)
        copies = len(tokens) // image_count
        packing = Packing.find(mask, prefix_ids(tokens, copies), image_count)
        if packing.longest == 1:
            return state["hidden"].index_select(0, packing.token_rows)

        state_by_caption = repeat_rows(self, state, copies)
        assert isinstance(state_by_caption, _ChatState)
        cache = state_by_caption.cache
        # No step follows, and the backward pass needs the recurrent state that an update would overwrite.
        cache.update_recurrent_state = lambda latest, *_, **__: latest

        decoder = self.model.get_decoder()
        if is_checkpointed:
            layers_context = checkpointed_layers(decoder, cache, packing.applied_to)
        else:
            layers_context = packing.applied_to(decoder)
        with layers_context:
            # Padding comes last, where no real token can attend to it, so it needs no attention mask.
            later_hidden, _ = self._forward_with_cache(state_by_caption, cache, tokens[:, : packing.longest - 1])

        distinct_hidden = torch.cat([state["hidden"], later_hidden.flatten(0, 1).index_select(0, packing.computed)])
        return distinct_hidden.index_select(0, packing.token_rows)

    # Parts of a batch

    def decoding_parts(self, features: Features, copies: int, max_length: int, keep_together: bool) -> list[Part]:
        lengths = prompt_lengths(features)
        batch = BatchSize(images=len(lengths), copies=copies, prompt_length=max(lengths), caption_length=max_length)
        indices = plan_decoding(batch, self._memory_costs(), self._limits(is_training=False), keep_together)
        return _parts(features, indices, is_checkpointed=False)

    def training_parts(self, features: Features, captions: Captions, min_parts: int) -> list[Part]:
        lengths = prompt_lengths(features)
        batch = BatchSize(
            images=len(lengths),
            copies=len(captions.tokens) // len(lengths),
            prompt_length=max(lengths),
            caption_length=int(captions.mask.sum(1).max()),
        )
        indices, is_checkpointed = plan_training(batch, self._memory_costs(), self._limits(is_training=True), min_parts)
        return _parts(features, indices, is_checkpointed)

    def device_limits(self, is_training: bool) -> DeviceLimits:
        """Returns what the device allows one part of a batch."""
        return DeviceLimits.measure(self.model, self.device, is_training)

    def _limits(self, is_training: bool) -> DeviceLimits:
        limits = self.device_limits(is_training)
        return replace(limits, budget_bytes=self.memory_share * limits.budget_bytes)

    def _memory_costs(self) -> MemoryCosts:
        if self.device not in self._costs_by_device:
            self._costs_by_device[self.device] = MemoryCosts(self.model)
        return self._costs_by_device[self.device]

    # Calls of the transformers model

    def _prefill(self, features: Features, is_checkpointed: bool) -> State:
        dtype = self.model.get_input_embeddings().weight.dtype
        inputs = build_model_inputs(features, pad_id=self.vocabulary.end_id, dtype=dtype)
        decoder = self.model.get_decoder()
        cache = transformers.DynamicCache(config=decoder.config)

        with checkpointed_layers(decoder, cache, _no_context) if is_checkpointed else nullcontext():
            output, next_position = prefill(self.model.base_model, inputs, cache=cache)
        self._output_class = type(output)

        hidden = output.last_hidden_state[:, -1]
        return _ChatState(cache, position=next_position, mask=inputs.get("attention_mask"), hidden=hidden)

    def _forward_with_cache(self, state: State, cache: Any, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """Adds `tokens` [rows, length] to the cache. Returns the last layer's outputs, and the new attention mask."""
        length = tokens.shape[1]
        mask = pad(state["mask"], (0, length), value=1) if "mask" in state else None
        positions = state["position"][:, None] + torch.arange(length, device=self.device)
        output = self.model.base_model(
            input_ids=self._to_model_ids(tokens),
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
        )
        return output.last_hidden_state, mask

    def _logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits for the last layer's outputs [rows, size].

        Some families cap or scale their logits after the output layer. So this runs the model's own `forward`, with its
        body replaced by a function that returns `hidden`.
        """
        body_output = self._output_class(last_hidden_state=hidden[None])
        dummy_ids = torch.empty(1, len(hidden), dtype=torch.long, device=self.device)
        with replaced_forward(self.model.base_model, lambda *_, **__: body_output):
            logits = self.model(input_ids=dummy_ids).logits
        return self.swap_end_logits(logits[0])


def _parts(features: Features, indices: list[PartIndices], is_checkpointed: bool) -> list[Part]:
    return [
        Part(select_photos(features, place.images), place.captions, place.copies, is_checkpointed) for place in indices
    ]


def _no_context(_: nn.Module) -> AbstractContextManager[None]:
    return nullcontext()
