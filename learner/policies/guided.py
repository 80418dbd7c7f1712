"""The guided captioner: the pooled image is added to the LSTM's input and output at every step."""

from typing import ClassVar

from torch import Tensor, nn

from capcritic.learner.policies.captioner import FeatureKind, Features, State
from capcritic.learner.policies.lstm import LstmCaptioner


class GuidedCaptioner(LstmCaptioner):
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
