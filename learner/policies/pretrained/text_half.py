"""The text half of a transformers model, as a captioner. It never calls `generate`, so no default of that applies."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count, takewhile
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from capcritic.learner.policies.captioner import Captioner, Features, State, repeat_rows, row_count
from capcritic.learner.policies.pretrained.families import Family
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.vocabulary import END


class TextHalf(Captioner):
    parallel_forward = True
    standardizes = False
    beams_at_once = 48  # Each has its own keys and values for every patch of its image: 42 MB in BLIP.
    vocabulary: SubwordVocabulary
    _ends: Tensor

    def __init__(self, model: Any, vocabulary: SubwordVocabulary, inputs: Mapping[str, int]) -> None:
        super().__init__(vocabulary, inputs)
        self.model = model
        # Kept on the device, since to send them there with each token would make the host wait.
        self.register_buffer("_ends", torch.tensor([END, vocabulary.end_id]), persistent=False)

    @property
    @abstractmethod
    def decoder(self) -> Any:
        """The part of the model that has the text's layers and the output layer."""

    @abstractmethod
    def _read(self, state: State, inputs: Tensor, wanted: Tensor | None) -> tuple[Tensor, State]:
        """Gives the logits after the inputs at the flat places `wanted`, or after all of them.

        Padding comes last, where no real token can attend to it, so it needs no attention mask.
        """

    def forward_samples(self, state: State, inputs: Tensor, mask: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        """The prompt, and with it the image's keys and values, are computed once for all of an image's captions."""
        images, length = row_count(state), int(mask.sum(1).max())
        distinct, rows = prefixes[mask].unique(return_inverse=True)  # The empty ones sort first, one for each image.
        logits, state = self.step(state, inputs[:images, 0])
        if length == 1:
            return logits, rows

        sources = torch.zeros_like(inputs).masked_scatter(mask, rows - images)[:, 1:length]
        places = mask[:, 1:length].flatten().nonzero()[:, 0]
        computed = places.new_zeros(len(distinct) - images)
        computed.scatter_reduce_(0, sources.flatten()[places], places, "amin", include_self=False)
        with packed_layers(self.decoder, computed, sources):
            later, _ = self._read(repeat_rows(self, state, len(inputs) // images), inputs[:, 1:length], computed)
        return torch.cat([logits, later]), rows

    def numbered(self, logits: Tensor) -> Tensor:
        """The model's logits, in the order of our numbers."""
        if self.vocabulary.end_id == END:
            return logits
        return logits.index_copy(1, self._ends, logits.index_select(1, self._ends.flip(0)))

    def _ids_of(self, inputs: Tensor) -> Tensor:
        end = self.vocabulary.end_id
        return inputs.masked_fill(inputs == END, end).masked_fill(inputs == end, END)

    def _own_tokens_only(self, count: int, wanted: Tensor | None) -> AbstractContextManager[Any]:
        """The output layer is the largest, and no loss has a term for the image, the prompt or padding."""

        def select(_: object, arguments: tuple[Tensor]) -> Tensor:
            hidden = arguments[0][:, -count:].flatten(0, 1)
            return (hidden if wanted is None else hidden.index_select(0, wanted))[None]

        return self.decoder.get_output_embeddings().register_forward_pre_hook(select)


class PretrainedCaptioner(TextHalf):
    """For the models that have no chat template, and give every photo as many tokens."""

    _prompt: Tensor

    def __init__(self, family: Family, vocabulary: SubwordVocabulary, feature_size: int) -> None:
        super().__init__(family.model, vocabulary, {"grid": feature_size})
        self.family = family
        self.register_buffer("_prompt", torch.tensor(vocabulary.prompt_ids), persistent=False)
        positions = getattr(family.decoder.config, "max_position_embeddings", math.inf)
        self.longest_caption = positions + 1 - len(vocabulary.prompt_ids)

    @property
    def decoder(self) -> Any:
        return self.family.decoder

    def encode(self, features: Features) -> State:
        return {"image": self.family.prepared(features["grid"])}

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        length = int(mask.sum(1).max())
        return self._read(state, inputs[:, :length], mask[:, :length].flatten().nonzero()[:, 0])[0]

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self._read(state, tokens[:, None], None)

    def _read(self, state: State, inputs: Tensor, wanted: Tensor | None) -> tuple[Tensor, State]:
        ids = self._ids_of(inputs)
        if is_empty(state):  # The first input stands for the start.
            ids = torch.cat([self._prompt.expand(len(ids), -1), ids[:, 1:]], dim=1)
        cache = cache_from(state, self.family.cross_attends)
        with self._own_tokens_only(inputs.shape[1], wanted):
            logits = self.family.read(ids, state["image"], cache)[0]
        return self.numbered(logits), state | state_of(cache)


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


@contextmanager
def packed_layers(decoder: Any, computed: Tensor, sources: Tensor) -> Iterator[None]:
    """The decoder's linear layers, which are most of its cost, run only on the tokens at the places `computed`.

    `sources` [captions, length] says which of those results each token gets, so the other layers see whole captions.
    """
    is_packed, output_layer = False, decoder.get_output_embeddings()  # Which the caller feeds as it needs.

    def pack(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
        nonlocal is_packed
        is_packed = arguments[0].shape[:-1] == sources.shape
        return arguments[0].flatten(0, 1).index_select(0, computed) if is_packed else None

    def unpack(_: nn.Module, __: object, output: Tensor) -> Tensor | None:
        return output.index_select(0, sources.flatten()).unflatten(0, sources.shape) if is_packed else None

    with ExitStack() as hooks:
        for layer in decoder.modules():
            if type(layer) in (nn.Linear, Conv1D) and layer is not output_layer:
                hooks.enter_context(layer.register_forward_pre_hook(pack))
                hooks.enter_context(layer.register_forward_hook(unpack))
        yield
