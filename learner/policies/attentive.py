"""The attentive captioner: the guided one, whose output also gets the cells of the image that its state points to."""

import math

import torch
from torch import Tensor, nn

from capcritic.learner.policies.captioner import Features, State, mean_region
from capcritic.learner.policies.guided import GuidedCaptioner


class AttentiveCaptioner(GuidedCaptioner):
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
