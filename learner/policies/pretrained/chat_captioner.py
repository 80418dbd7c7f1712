"""A chat model's language model, wrapped as a `Captioner`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from capcritic.embedder.chat_models import copy_cache, prefill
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
        with self._limit_output_layer(length=1, logit_positions=None):
            output, next_position = prefill(self.model, inputs)

        first_logits = self.swap_end_logits(output.logits[0])
        return _ChatState(output.cache, position=next_position, mask=inputs.get("attention_mask"), logits=first_logits)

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
        cache = copy_cache(state.cache)
        cache.reorder_cache(rows)
        return _ChatState(cache, **super().select(state, rows))

    def _run_decoder(self, state: State, inputs: Tensor, logit_positions: Tensor | None) -> tuple[Tensor, State]:
        assert isinstance(state, _ChatState)
        length = inputs.shape[1]
        cache = copy_cache(state.cache)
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
