"""The one-layer LSTM captioners, which differ in where the image enters: `encode`, `advance` or `readout`."""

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
    """The word embedding, recurrence and output layer that all the LSTM captioners share."""

    accumulates_step_gradients = True
    gate_blocks: ClassVar[int] = 4
    """The number of `hidden_size` blocks in a gate layer: the input, forget and output gates, then the cell input."""
    recurrent_keys: ClassVar[tuple[str, ...]] = ("hidden", "cell")
    """The entries of the state that `advance` reads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        sizes: Mapping[Source, int],
        *,
        hidden_size: int,
        embedding_size: int,
        dropout: float,
    ) -> None:
        super().__init__(vocabulary, sizes["image"])
        self.hidden_size = hidden_size
        self.embedding = nn.Embedding(len(vocabulary), embedding_size)
        self.input_gates = nn.Linear(embedding_size, self.gate_blocks * hidden_size)
        self.hidden_gates = nn.Linear(hidden_size, self.gate_blocks * hidden_size, bias=False)
        self.output = nn.Linear(hidden_size, len(vocabulary))
        self.dropout = nn.Dropout(dropout)
        self.add_image_layers(sizes["image"], hidden_size, embedding_size)

    @abstractmethod
    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        """Creates the layers through which this kind of captioner reads the image."""

    @abstractmethod
    def advance(self, state: State, word_gates: Tensor) -> State:
        """Returns the state after one step of the recurrence, given the input word's share of the gates."""

    def readout(self, state: State, hidden: Tensor) -> Tensor:
        """Turns `hidden` [rows, positions, size] into the output layer's input, which does not feed the recurrence."""
        return hidden

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        state = self.advance(state, self._word_gates(tokens))
        readout = self.readout(state, state["hidden"][:, None])[:, 0]
        return self.output(self.dropout(readout)), state

    def forward(self, state: State, inputs: Tensor, mask: Tensor) -> Tensor:
        # Only the recurrence runs token by token. The longest captions come first, so finished ones drop off the end.
        packed = pack_padded_sequence(inputs, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        assert packed.sorted_indices is not None
        active_state = self.select({key: state[key] for key in self.recurrent_keys}, packed.sorted_indices)

        hidden_by_position = []
        for word_gates in self._word_gates(packed.data).split(packed.batch_sizes.tolist()):
            active_count = len(word_gates)
            if active_count < len(active_state["hidden"]):
                active_state = {key: tensor[:active_count] for key, tensor in active_state.items()}
            active_state = self.advance(active_state, word_gates)
            hidden_by_position.append(active_state["hidden"])

        packed_hidden = packed._replace(data=torch.cat(hidden_by_position))
        hidden, _ = pad_packed_sequence(packed_hidden, batch_first=True, total_length=mask.shape[1])
        return self.output(self.dropout(self.readout(state, hidden)[mask]))

    def zero_state(self, rows: int) -> State:
        """Returns a hidden state and a cell of zeros."""
        # They have the buffers' type, so that under autocast the cell still accumulates in float32.
        zeros = self.feature_mean.new_zeros(rows, self.hidden_size)
        return {"hidden": zeros, "cell": zeros}

    def update_cell(self, state: State, gates: Tensor, cell_input: Tensor) -> State:
        """Returns the next state, given the three gates before their sigmoid, and the activated cell input."""
        input_gate, forget_gate, output_gate = gates.sigmoid().chunk(3, dim=1)
        cell = forget_gate * state["cell"] + input_gate * cell_input
        return state | {"hidden": output_gate * cell.tanh(), "cell": cell}

    def lstm_step(self, state: State, input_gates: Tensor) -> State:
        """Returns the state after a standard LSTM update, given the input's share of the gates."""
        gates, cell_input = self._pre_activations(state, input_gates)
        return self.update_cell(state, gates, cell_input.tanh())

    def _pre_activations(self, state: State, input_gates: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the hidden state's share to the input's, and returns the sum as the three gates and the cell input."""
        gates, cell_input = (input_gates + self.hidden_gates(state["hidden"])).split(3 * self.hidden_size, dim=1)
        return gates, cell_input

    def _word_gates(self, tokens: Tensor) -> Tensor:
        return self.input_gates(self.dropout(self.embedding(tokens)))


class FcCaptioner(LstmCaptioner):
    """An LSTM that reads the pooled image once, as if it were a word before the start token."""

    feature_kind = "pooled"

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, embedding_size)

    def encode(self, features: Features) -> State:
        image = self.image(self.standardized(features, "pooled"))
        return self.lstm_step(self.zero_state(len(image)), self.input_gates(image))

    def advance(self, state: State, word_gates: Tensor) -> State:
        return self.lstm_step(state, word_gates)


class Att2inCaptioner(LstmCaptioner):
    """An LSTM with additive attention over the image grid, which feeds the cell input and not the gates."""

    feature_kind = "grid"
    recurrent_keys = ("hidden", "cell", "regions", "keys", "padding")
    gate_blocks = 5  # The cell input is the larger of two blocks (maxout).

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, hidden_size)
        self.attention_keys = nn.Linear(hidden_size, hidden_size)
        self.attention_query = nn.Linear(hidden_size, hidden_size, bias=False)
        self.attention_score = nn.Linear(hidden_size, 1, bias=False)
        self.attended_cell_input = nn.Linear(hidden_size, 2 * hidden_size, bias=False)

    def encode(self, features: Features) -> State:
        regions = self.dropout(self.image(self.standardized(features, "grid")))
        image_state = {"regions": regions, "keys": self.attention_keys(regions), "padding": ~features["grid_mask"]}
        return self.zero_state(len(regions)) | image_state

    def advance(self, state: State, word_gates: Tensor) -> State:
        query = self.attention_query(state["hidden"])
        scores = self.attention_score((state["keys"] + query[:, None]).tanh()).squeeze(2)
        attention = scores.masked_fill(state["padding"], -torch.inf).softmax(dim=1)
        attended = torch.bmm(attention[:, None], state["regions"]).squeeze(1)

        gates, cell_inputs = self._pre_activations(state, word_gates)
        first_block, second_block = (cell_inputs + self.attended_cell_input(attended)).chunk(2, dim=1)
        return self.update_cell(state, gates, torch.maximum(first_block, second_block))


class GuidedCaptioner(LstmCaptioner):
    """An LSTM that has the pooled image added to its input and to its output at every step."""

    feature_kind: ClassVar[FeatureKind] = "pooled"
    recurrent_keys = ("hidden", "cell", "image_gates")

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, hidden_size)
        self.image_gates = nn.Linear(hidden_size, self.gate_blocks * hidden_size, bias=False)

    def encode(self, features: Features) -> State:
        return self.encode_pooled(self.standardized(features, "pooled"))

    def encode_pooled(self, pooled: Tensor) -> State:
        """Returns the state before the first token, from one standardized vector for each image."""
        image = self.dropout(self.image(self.dropout(pooled)).relu())
        # The image's share of the gates is the same at every step, so it is computed once.
        return self.zero_state(len(image)) | {"image": image, "image_gates": self.image_gates(image)}

    def advance(self, state: State, word_gates: Tensor) -> State:
        return self.lstm_step(state, word_gates + state["image_gates"])

    def readout(self, state: State, hidden: Tensor) -> Tensor:
        return hidden + state["image"][:, None]


class AttentiveCaptioner(GuidedCaptioner):
    """The guided captioner, whose output also gets dot-product attention over the cells of the image."""

    feature_kind = "cells"

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        super().add_image_layers(feature_size, hidden_size, embedding_size)
        self.regions = nn.Linear(feature_size, hidden_size)

    def encode(self, features: Features) -> State:
        cells = self.standardized(features, "grid")
        mask = features["grid_mask"]

        # All of an image's cells share one dropout mask, since they are too alike for separate masks to hide anything.
        dropout_mask = self.dropout(torch.ones_like(cells[:, :1]))
        regions = self.regions(cells * dropout_mask)
        return self.encode_pooled(mean_region(cells, mask)) | {"regions": regions, "padding": ~mask}

    def readout(self, state: State, hidden: Tensor) -> Tensor:
        regions = state["regions"]
        scores = hidden @ regions.mT / math.sqrt(self.hidden_size)
        attention = scores.masked_fill(state["padding"][:, None], -torch.inf).softmax(dim=2)
        return super().readout(state, hidden) + attention @ regions
