"""A chat model's language model, wrapped as a `Captioner`."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from capcritic.learner.policies.captioner import Features, State
from capcritic.learner.policies.pretrained.chat_vision import build_model_inputs
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.pretrained.text_decoder import TransformersCaptioner


class _ChatState(State):
    """A state that also holds the model's own cache object.

    That object is kept as it is, since a layer of it may hold keys and values, a sliding window of them, or a recurrent
    state. The tensors are:

    - "position" [rows]: the position id of each row's next token;
    - "mask" [rows, tokens so far]: the attention mask, only if the prompts needed padding;
    - "logits" [rows, vocabulary]: the logits of the caption's first token, only until the first step.
    """

    def __init__(self, cache: Any, **tensors: Tensor | None) -> None:
        super().__init__({name: tensor for name, tensor in tensors.items() if tensor is not None})
        self.cache = cache


class ChatCaptioner(TransformersCaptioner):
    """A captioner for chat models. `encode` runs the prefill: it reads a photo's prompt once, for all its captions."""

    def __init__(self, model: Any, vocabulary: SubwordVocabulary) -> None:
        embedding_size = model.get_input_embeddings().weight.shape[1]
        super().__init__(model, vocabulary, {"pooled": embedding_size})

    @property
    def decoder(self) -> Any:
        return self.model

    def encode(self, features: Features) -> State:
        dtype = self.model.get_input_embeddings().weight.dtype
        inputs = build_model_inputs(features, pad_id=self.vocabulary.end_id, dtype=dtype)
        ids = inputs["input_ids"]
        mask = inputs.get("attention_mask")
        is_real_token = torch.ones_like(ids) if mask is None else mask
        positions = (is_real_token.cumsum(1) - 1).clamp(min=0)

        def set_position_ids(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            # Some models, such as Qwen's, compute two-dimensional positions for a photo's tokens, and we record those.
            # The other models get ours, since their default positions would count the padding.
            nonlocal positions
            if kwargs.get("position_ids") is not None:
                positions = kwargs["position_ids"]
            return args, kwargs | {"position_ids": positions}

        position_hook = self.model.get_decoder().register_forward_pre_hook(set_position_ids, with_kwargs=True)
        with position_hook, self._limit_output_layer(length=1, logit_positions=None):
            output = self.model(**inputs, use_cache=True)

        next_position = positions[..., -1].reshape(-1, len(ids)).amax(0) + 1
        first_logits = self.swap_end_logits(output.logits[0])
        return _ChatState(output.cache, position=next_position, mask=mask, logits=first_logits)

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        # No two captions share an image here, so every position gets a prefix id of its own.
        rows, length = inputs.shape
        prefixes = torch.arange(rows * length, device=self.device).view(length, rows).T
        logits, logit_rows = self.forward_samples(state, inputs, mask, prefixes)
        return logits.index_select(0, logit_rows)

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        assert isinstance(state, _ChatState)
        if "logits" in state:  # The first input stands for the prompt, which `encode` has read already.
            return state["logits"], _ChatState(state.cache, position=state["position"], mask=state.get("mask"))
        return self._run_decoder(state, tokens[:, None], None)

    def select(self, state: State, rows: Tensor) -> State:
        assert isinstance(state, _ChatState)
        cache = _copy_cache(state.cache)
        cache.reorder_cache(rows)
        return _ChatState(cache, **super().select(state, rows))

    def _run_decoder(self, state: State, inputs: Tensor, logit_positions: Tensor | None) -> tuple[Tensor, State]:
        assert isinstance(state, _ChatState)
        length = inputs.shape[1]
        cache = _copy_cache(state.cache)
        if logit_positions is not None:
            # This is teacher forcing. No step follows it, and the backward pass needs the recurrent state that an
            # update would overwrite.
            cache.update_recurrent_state = lambda latest, *_, **__: latest

        mask = pad(state["mask"], (0, length), value=1) if "mask" in state else None
        positions = state["position"][:, None] + torch.arange(length, device=self.device)
        with self._limit_output_layer(length, logit_positions):
            output = self.model(
                input_ids=self._to_model_ids(inputs),
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=True,
            )
        new_state = _ChatState(cache, position=state["position"] + length, mask=mask)
        return self.swap_end_logits(output.logits[0]), new_state


def _copy_cache(cache: Any) -> Any:
    """Returns a copy of the cache that can be extended without changing the original.

    Keys and values are shared, since the model replaces them and never changes them in place. Convolution and recurrent
    states are changed in place, so they are cloned.
    """
    memo = {}
    for layer in cache.layers:
        for name in ("keys", "values"):
            tensor = getattr(layer, name, None)
            memo[id(tensor)] = tensor
        for name in ("conv_states", "recurrent_states"):
            for tensor in getattr(layer, name, {}).values():
                if tensor is not None:
                    memo[id(tensor)] = tensor.clone()
    return deepcopy(cache, memo)
