"""The FC captioner: the LSTM reads the pooled image once, as if it were a word before the start token."""

from torch import Tensor, nn

from capcritic.learner.policies.captioner import Features, State
from capcritic.learner.policies.lstm import LstmCaptioner


class FcCaptioner(LstmCaptioner):
    feature_kind = "pooled"

    def add_image_layers(self, feature_size: int, hidden_size: int, embedding_size: int) -> None:
        self.image = nn.Linear(feature_size, embedding_size)

    def encode(self, features: Features) -> State:
        image = self.image(self.standardized(features, "pooled"))
        return self.plain_step(self.zero_state(len(image)), self.input_gates(image))

    def advance(self, state: State, word_gates: Tensor) -> State:
        return self.plain_step(state, word_gates)
