"""The text half of a chat model, as a captioner. `encode` reads each photo's prompt once, for all its captions."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from capcritic.learner.policies.captioner import Features, State
from capcritic.learner.policies.pretrained.chat_vision import model_inputs
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.pretrained.text_half import TextHalf


class _Context(State):
    """Each row's next position, with any mask of padding, and until the first step, the first token's logits.

    The cache is the model's own, since its layers may hold keys, a sliding window of them, or a recurrent state.
    """

    def __init__(self, cache: Any, **tensors: Tensor | None) -> None:
        super().__init__({name: each for name, each in tensors.items() if each is not None})
        self.cache = cache


class ChatCaptioner(TextHalf):
    def __init__(self, model: Any, vocabulary: SubwordVocabulary) -> None:
        super().__init__(model, vocabulary, {"pooled": model.get_input_embeddings().weight.shape[1]})

    @property
    def decoder(self) -> Any:
        return self.model

    def encode(self, features: Features) -> State:
        inputs = model_inputs(features, self.vocabulary.end_id, self.model.get_input_embeddings().weight.dtype)
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        positions = ((torch.ones_like(ids) if mask is None else mask).cumsum(1) - 1).clamp(min=0)

        def with_positions(_: nn.Module, arguments: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            """Some models, such as Qwen's, place a photo's tokens in two dimensions. The rest would count padding."""
            nonlocal positions
            positions = positions if given.get("position_ids") is None else given["position_ids"]
            return arguments, given | {"position_ids": positions}

        hook = self.model.get_decoder().register_forward_pre_hook(with_positions, with_kwargs=True)
        with hook, self._own_tokens_only(1, None):
            output = self.model(**inputs, use_cache=True)
        following = positions[..., -1].reshape(-1, len(ids)).amax(0) + 1
        return _Context(output.cache, position=following, mask=mask, logits=self.numbered(output.logits[0]))

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        rows, length = inputs.shape
        distinct = torch.arange(rows * length, device=self.device).view(length, rows).T
        logits, places = self.forward_samples(state, inputs, mask, distinct)
        return logits.index_select(0, places)

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        assert isinstance(state, _Context)
        if "logits" in state:
            return state["logits"], _Context(state.cache, position=state["position"], mask=state.get("mask"))
        return self._read(state, tokens[:, None], None)

    def select(self, state: State, rows: Tensor) -> State:
        assert isinstance(state, _Context)
        (cache := _copied(state.cache)).reorder_cache(rows)
        return _Context(cache, **super().select(state, rows))

    def _read(self, state: State, inputs: Tensor, wanted: Tensor | None) -> tuple[Tensor, State]:
        assert isinstance(state, _Context)
        count, cache = inputs.shape[1], _copied(state.cache)
        if wanted is not None:  # Nothing follows whole captions, and the gradient needs the state that this overwrites.
            cache.update_recurrent_state = lambda latest, *_, **__: latest
        mask = pad(state["mask"], (0, count), value=1) if "mask" in state else None
        positions = state["position"][:, None] + torch.arange(count, device=self.device)
        with self._own_tokens_only(count, wanted):
            given = {"attention_mask": mask, "position_ids": positions, "cache": cache, "use_cache": True}
            logits = self.model(input_ids=self._ids_of(inputs), **given).logits[0]
        return self.numbered(logits), _Context(cache, position=state["position"] + count, mask=mask)


def _copied(cache: Any) -> Any:
    """One that can go on alone. It shares the keys and values, which are replaced and never changed in place."""
    shared = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
    memo = {id(each): each for each in shared}
    for layer in cache.layers:
        for name in ("conv_states", "recurrent_states"):
            memo |= {id(each): each.clone() for each in getattr(layer, name, {}).values() if each is not None}
    return deepcopy(cache, memo)
