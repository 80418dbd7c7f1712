"""The guided captioner: the pooled image is added to the LSTM's input and output at every step."""

from torch import Tensor, nn

from capcritic.learner.captioner import Features, State
from capcritic.learner.models.lstm import LstmCaptioner


class GuidedCaptioner(LstmCaptioner):
    feature_kind = "pooled"

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, hidden_size)
        self.image_gates = nn.Linear(hidden_size, self.gate_blocks * hidden_size, bias=False)

    def encode(self, features: Features) -> State:
        image = self.dropout(self.image(self.dropout(self.standardized(features, "pooled"))).relu())
        # The image's share of the gates is the same at every step, so it is computed once.
        return self.zero_state(len(image)) | {"image": image, "image_gates": self.image_gates(image)}

    def advance(self, state: State, word_gates: Tensor) -> tuple[Tensor, State]:
        state = self.plain_step(state, word_gates + state["image_gates"])
        return state["hidden"] + state["image"], state
