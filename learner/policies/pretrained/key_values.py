"""transformers' attention cache as named tensors, whose rows the decoders can drop, repeat and reorder."""

from itertools import count, takewhile
from typing import Any

import transformers

from capcritic.learner.policies.captioner import State


def cache_from(state: State, cross_attends: bool) -> Any:
    own = _filled(state, "own")
    return transformers.EncoderDecoderCache(own, _filled(state, "cross")) if cross_attends else own


def state_of(cache: Any) -> State:
    crossed = isinstance(cache, transformers.EncoderDecoderCache)
    parts = {"own": cache.self_attention_cache, "cross": cache.cross_attention_cache} if crossed else {"own": cache}
    return {
        f"{part}_{kind}{number}": getattr(layer, kind)
        for part, each in parts.items()
        for number, layer in enumerate(each.layers)
        for kind in ("keys", "values")
    }


def is_empty(state: State) -> bool:
    return "own_keys0" not in state


def _filled(state: State, part: str) -> Any:
    cache: Any = transformers.DynamicCache()
    for number in takewhile(lambda each: f"{part}_keys{each}" in state, count()):
        keys, values = state[f"{part}_keys{number}"], state[f"{part}_values{number}"]
        cache.update(keys[:, :, :0], values[:, :, :0], number)  # It would copy the whole ones.
        cache.layers[number].keys, cache.layers[number].values = keys, values
    return cache
