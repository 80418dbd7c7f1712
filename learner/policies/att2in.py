"""The ATT captioner (att2in): additive attention over the image grid feeds the cell input, and not the gates."""

import torch
from torch import Tensor, nn

from capcritic.learner.policies.captioner import Features, State
from capcritic.learner.policies.lstm import LstmCaptioner


class Att2inCaptioner(LstmCaptioner):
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
