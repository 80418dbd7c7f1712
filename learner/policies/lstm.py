"""The one-layer LSTM captioners. They differ in `encode`, `advance` and `look`."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from capcritic.learner.policies.captioner import Captioner, FeatureKind, Features, Source, State, mean_region
from capcritic.learner.policies.vocabulary import Vocabulary


class LstmCaptioner(Captioner):
    # The input, forget and output gates, then the cell input.
    gate_blocks: ClassVar[int] = 4
    recurrent: ClassVar[tuple[str, ...]] = ("hidden", "cell")
    """The parts of the state that `advance` reads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        sizes: Mapping[Source, int],
        *,
        hidden_size: int,
        embedding_size: int,
        dropout: float,
    ) -> None:
        super().__init__(vocabulary, {"pooled" if self.feature_kind == "pooled" else "grid": sizes["image"]})
        self.hidden_size = hidden_size
        self.embedding = nn.Embedding(len(vocabulary), embedding_size)
        self.input_gates = nn.Linear(embedding_size, self.gate_blocks * hidden_size)
        self.hidden_gates = nn.Linear(hidden_size, self.gate_blocks * hidden_size, bias=False)
        self.output = nn.Linear(hidden_size, len(vocabulary))
        self.dropout = nn.Dropout(dropout)
        self.add_image_layers(sizes["image"], hidden_size, embedding_size)

    @abstractmethod
    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None: ...

    @abstractmethod
    def advance(self, state: State, word_gates: Tensor) -> State:
        """One step of the recurrence."""

    def look(self, state: State, hidden: Tensor) -> Tensor:
        """The output layer's input, for hidden states [rows, positions, size]. It does not feed the recurrence."""
        return hidden

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        state = self.advance(state, self._word_gates(tokens))
        return self.output(self.dropout(self.look(state, state["hidden"][:, None])[:, 0])), state

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        # Only the recurrence runs token by token. With the longest captions first, finished ones fall off the end.
        packed = pack_padded_sequence(inputs, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        assert packed.sorted_indices is not None
        going, hidden = self.select({name: state[name] for name in self.recurrent}, packed.sorted_indices), []
        for word_gates in self._word_gates(packed.data).split(packed.batch_sizes.tolist()):
            if len(word_gates) < len(going["hidden"]):
                going = {name: rows[: len(word_gates)] for name, rows in going.items()}
            going = self.advance(going, word_gates)
            hidden.append(going["hidden"])
        padded, _ = pad_packed_sequence(
            packed._replace(data=torch.cat(hidden)), batch_first=True, total_length=mask.shape[1]
        )
        return self.output(self.dropout(self.look(state, padded)[mask]))

    def zero_state(self, rows: int) -> State:
        # In the buffers' type, so that under autocast the cell still accumulates in float32.
        zeros = self.feature_mean.new_zeros(rows, self.hidden_size)
        return {"hidden": zeros, "cell": zeros}

    def update_cell(self, state: State, gates: Tensor, cell_input: Tensor) -> State:
        write, keep, read = gates.sigmoid().chunk(3, dim=1)
        cell = keep * state["cell"] + write * cell_input
        return state | {"hidden": read * cell.tanh(), "cell": cell}

    def plain_step(self, state: State, input_gates: Tensor) -> State:
        """The textbook LSTM update."""
        gates, cell_input = (input_gates + self.hidden_gates(state["hidden"])).split(3 * self.hidden_size, dim=1)
        return self.update_cell(state, gates, cell_input.tanh())

    def _word_gates(self, tokens: Tensor) -> Tensor:
        return self.input_gates(self.dropout(self.embedding(tokens)))


class FcCaptioner(LstmCaptioner):
    """The LSTM reads the pooled image once, as if it were a word before the start token."""

    feature_kind = "pooled"

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, embedding_size)

    def encode(self, features: Features) -> State:
        image = self.image(self.standardized(features, "pooled"))
        return self.plain_step(self.zero_state(len(image)), self.input_gates(image))

    def advance(self, state: State, word_gates: Tensor) -> State:
        return self.plain_step(state, word_gates)


class Att2inCaptioner(LstmCaptioner):
    """Additive attention over the image grid feeds the cell input, and not the gates."""

    feature_kind = "grid"
    recurrent = ("hidden", "cell", "regions", "keys", "padding")
    gate_blocks = 5  # The cell input is the larger of two blocks (maxout).

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, hidden_size)
        self.attention_keys = nn.Linear(hidden_size, hidden_size)
        self.attention_query = nn.Linear(hidden_size, hidden_size, bias=False)
        self.attention_score = nn.Linear(hidden_size, 1, bias=False)
        self.attended_cell_input = nn.Linear(hidden_size, 2 * hidden_size, bias=False)

    def encode(self, features: Features) -> State:
        regions = self.dropout(self.image(self.standardized(features, "grid")))
        image = {"regions": regions, "keys": self.attention_keys(regions), "padding": ~features["grid_mask"]}
        return self.zero_state(len(regions)) | image

    def advance(self, state: State, word_gates: Tensor) -> State:
        query = self.attention_query(state["hidden"])
        scores = self.attention_score((state["keys"] + query[:, None]).tanh()).squeeze(2)
        attention = scores.masked_fill(state["padding"], -torch.inf).softmax(dim=1)
        attended = torch.bmm(attention[:, None], state["regions"]).squeeze(1)

        gates, cell_input = (word_gates + self.hidden_gates(state["hidden"])).split(3 * self.hidden_size, dim=1)
        cell_input = torch.maximum(*(cell_input + self.attended_cell_input(attended)).chunk(2, dim=1))
        return self.update_cell(state, gates, cell_input)


class GuidedCaptioner(LstmCaptioner):
    """The pooled image is added to the LSTM's input and output at every step."""

    feature_kind: ClassVar[FeatureKind] = "pooled"
    recurrent = ("hidden", "cell", "image_gates")

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, hidden_size)
        self.image_gates = nn.Linear(hidden_size, self.gate_blocks * hidden_size, bias=False)

    def encode(self, features: Features) -> State:
        return self.guided_by(self.standardized(features, "pooled"))

    def guided_by(self, pooled: Tensor) -> State:
        image = self.dropout(self.image(self.dropout(pooled)).relu())
        # The image's share of the gates is the same at every step, so it is computed once.
        return self.zero_state(len(image)) | {"image": image, "image_gates": self.image_gates(image)}

    def advance(self, state: State, word_gates: Tensor) -> State:
        return self.plain_step(state, word_gates + state["image_gates"])

    def look(self, state: State, hidden: Tensor) -> Tensor:
        return hidden + state["image"][:, None]


class AttentiveCaptioner(GuidedCaptioner):
    """The guided captioner, whose output also gets the cells of the image that its state points to."""

    feature_kind = "cells"

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        super().add_image_layers(feature_size, hidden_size, embedding_size)
        self.regions = nn.Linear(feature_size, hidden_size)

    def encode(self, features: Features) -> State:
        cells, mask = self.standardized(features, "grid"), features["grid_mask"]
        # One dropout mask for all of an image's cells, which are too alike for separate masks to hide anything.
        regions = self.regions(cells * self.dropout(torch.ones_like(cells[:, :1])))
        return self.guided_by(mean_region(cells, mask)) | {"regions": regions, "padding": ~mask}

    def look(self, state: State, hidden: Tensor) -> Tensor:
        regions = state["regions"]
        scores = hidden @ regions.mT / math.sqrt(self.hidden_size)
        attention = scores.masked_fill(state["padding"][:, None], -torch.inf).softmax(dim=2)
        return super().look(state, hidden) + attention @ regions
