"""Two captioners as a user would write them, with nothing but capcritic's public names."""

import torch
from torch import nn

import capcritic


class Gru(capcritic.Captioner):
    """A recurrent captioner that has only the required members, and tied input and output weights."""

    class Settings(capcritic.Settings):
        width: int = 24

    def __init__(self, vocabulary, feature_size, **settings):
        super().__init__(vocabulary, feature_size, **settings)
        width = self.settings.width
        self.start = nn.Linear(feature_size, width)
        self.embedding = nn.Embedding(len(vocabulary), width)
        self.cell = nn.GRUCell(width, width)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(width, len(vocabulary))
        self.output.weight = self.embedding.weight

    def encode(self, features):
        return {"hidden": self.start(self.standardized(features, "pooled")).tanh()}

    def step(self, state, tokens):
        hidden = self.cell(self.embedding(tokens), state["hidden"])
        return self.output(self.dropout(hidden)), {"hidden": hidden}


class Transformer(capcritic.Captioner):
    """A one-layer transformer over a grid of features, with its own `forward`."""

    feature_kind = "grid"
    parallel_forward = True
    max_caption_tokens = 16

    def __init__(self, vocabulary, feature_size, **settings):
        super().__init__(vocabulary, feature_size, **settings)
        self.project = nn.Linear(feature_size, 16)
        self.embedding = nn.Embedding(len(vocabulary), 16)
        self.positions = nn.Embedding(self.max_caption_tokens, 16)
        self.layer = nn.TransformerDecoderLayer(16, nhead=2, dim_feedforward=32, batch_first=True)
        self.output = nn.Linear(16, len(vocabulary))

    def encode(self, features):
        regions = self.project(self.standardized(features, "grid"))
        no_tokens = torch.zeros(len(regions), 0, dtype=torch.long, device=self.device)
        return {"regions": regions, "tokens": no_tokens}

    def step(self, state, tokens):
        so_far = torch.cat([state["tokens"], tokens[:, None]], dim=1)
        return self._logits(state["regions"], so_far)[:, -1], {**state, "tokens": so_far}

    def forward(self, state, inputs, mask):
        return self._logits(state["regions"], inputs)[mask]

    def causal_mask(self, length):
        return nn.Transformer.generate_square_subsequent_mask(length, device=self.device)

    def _logits(self, regions, tokens):
        length = tokens.shape[1]
        embedded = self.embedding(tokens) + self.positions.weight[:length]
        return self.output(self.layer(embedded, regions, tgt_mask=self.causal_mask(length)))
