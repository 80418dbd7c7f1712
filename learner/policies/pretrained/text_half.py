"""The text half of a transformers model, as a captioner. It never calls `generate`, so no default of that applies."""

import math

import torch
from torch import Tensor

from capcritic.learner.policies.captioner import Captioner, Features, State, repeat_rows, row_count
from capcritic.learner.policies.pretrained.families import Family
from capcritic.learner.policies.pretrained.key_values import cache_from, is_empty, state_of
from capcritic.learner.policies.pretrained.packing import packed_layers
from capcritic.learner.policies.pretrained.subwords import Subwords
from capcritic.learner.policies.vocabulary import END


class PretrainedCaptioner(Captioner):
    feature_kind = "grid"
    parallel_forward = True
    beams_at_once = 48  # Each has its own keys and values for every patch of its image: 42 MB in BLIP.
    vocabulary: Subwords

    def __init__(self, family: Family, vocabulary: Subwords, feature_size: int) -> None:
        super().__init__(vocabulary, {"grid": feature_size})
        self.family, self.model = family, family.model
        positions = getattr(family.decoder.config, "max_position_embeddings", math.inf)
        self.longest_caption = positions + 1 - len(vocabulary.prompt_ids)

    def encode(self, features: Features) -> State:
        return {"image": self.family.prepared(features["grid"])}

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        length = int(mask.sum(1).max())
        return self._read(state, inputs[:, :length], mask[:, :length].flatten().nonzero()[:, 0])[0]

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
        with packed_layers(self.family.decoder, computed, sources):
            later, _ = self._read(repeat_rows(self, state, len(inputs) // images), inputs[:, 1:length], computed)
        return torch.cat([logits, later]), rows

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self._read(state, tokens[:, None], None)

    def _read(self, state: State, inputs: Tensor, wanted: Tensor | None) -> tuple[Tensor, State]:
        """Gives the logits after the inputs at the flat places `wanted`, or after all of them.

        Padding comes last, where no real token can attend to it, so it needs no attention mask.
        """
        end = self.vocabulary.end_id
        ids = inputs.masked_fill(inputs == END, end).masked_fill(inputs == end, END)
        if is_empty(state):  # The first input stands for the start.
            ids = torch.cat([ids.new_tensor(self.vocabulary.prompt_ids).expand(len(ids), -1), ids[:, 1:]], dim=1)

        def own_tokens_only(_: object, arguments: tuple[Tensor]) -> Tensor:
            """The output layer is the largest, and no loss has a term for the image, the prompt or padding."""
            hidden = arguments[0][:, -inputs.shape[1] :].flatten(0, 1)
            return (hidden if wanted is None else hidden.index_select(0, wanted))[None]

        cache = cache_from(state, self.family.cross_attends)
        with self.family.decoder.get_output_embeddings().register_forward_pre_hook(own_tokens_only):
            logits = self.family.read(ids, state["image"], cache)[0]
        if end != END:
            places = ids.new_tensor([END, end])
            logits = logits.index_copy(1, places, logits.index_select(1, places.flip(0)))
        return logits, state | state_of(cache)
