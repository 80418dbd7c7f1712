"""The text half of a transformers model, as a captioner. It never calls `generate`, so no default of that applies."""

import math

import torch
from torch import Tensor

from capcritic.learner.captioner import Captioner, Features, State, row_count
from capcritic.learner.pretrained.families import Family
from capcritic.learner.pretrained.key_values import cache_from, is_empty, state_of
from capcritic.learner.pretrained.subwords import Subwords
from capcritic.learner.vocabulary import END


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
        return self._read(state, inputs, mask)[0]

    def forward_samples(self, state: State, inputs: Tensor, mask: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        """The prompt, and with it the image's keys and values, are computed once for all of an image's captions."""
        images = row_count(state)
        owners = torch.arange(len(inputs), device=self.device) // (len(inputs) // images)
        logits, state = self.step(state, inputs[:images, 0])
        later = mask[:, 1:]
        if later.any():
            logits = torch.cat([logits, self(self.select(state, owners), inputs[:, 1:], later)])
        later_rows = images - 1 + later.flatten().cumsum(0).view(later.shape)
        return logits, torch.cat([owners[:, None], later_rows], dim=1)[mask]

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        return self._read(state, tokens[:, None], None)

    def _read(self, state: State, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, State]:
        """Padding comes last, where no real token can attend to it, so it needs no attention mask."""
        if mask is not None:
            length = int(mask.sum(1).max())
            inputs, mask = inputs[:, :length], mask[:, :length]
        end = self.vocabulary.end_id
        ids = inputs.masked_fill(inputs == END, end).masked_fill(inputs == end, END)
        if is_empty(state):  # The first input stands for the start.
            ids = torch.cat([ids.new_tensor(self.vocabulary.prompt_ids).expand(len(ids), -1), ids[:, 1:]], dim=1)

        def own_tokens_only(_: object, arguments: tuple[Tensor]) -> Tensor:
            """The output layer is the largest, and no loss has a term for the image, the prompt or padding."""
            hidden = arguments[0][:, -inputs.shape[1] :]
            return (hidden[:, 0] if mask is None else hidden[mask])[None]

        cache = cache_from(state, self.family.cross_attends)
        with self.family.decoder.get_output_embeddings().register_forward_pre_hook(own_tokens_only):
            logits = self.family.read(ids, state["image"], cache)[0]
        if end != END:
            places = ids.new_tensor([END, end])
            logits = logits.index_copy(1, places, logits.index_select(1, places.flip(0)))
        return logits, state | state_of(cache)
