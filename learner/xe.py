"""The cross-entropy stage: predict each word of a reference from the words before it."""

import math

import numpy as np
import torch
from torch import Tensor

from capcritic.learner.captioner import Captioner
from capcritic.learner.decoding import Captions
from capcritic.learner.devices import autocast
from capcritic.learner.features import ImageSet
from capcritic.learner.losses import cross_entropy_loss
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.settings import XeSettings
from capcritic.learner.team import ALONE, Team
from capcritic.learner.vocabulary import END


class CrossEntropy:
    name = "xe"
    headline = "loss"

    def __init__(
        self, model: Captioner, images: ImageSet, settings: XeSettings, max_length: int, seed: int, team: Team = ALONE
    ) -> None:
        self._team, seed = team, derive_seed(seed, self.name)
        self._batches = ReferenceBatches(model, images, settings.batch_size, max_length, seed, team)
        self.steps_per_epoch = math.ceil(len(self._batches) / settings.batch_size)
        self.total_steps = math.ceil(settings.epochs * self.steps_per_epoch)

    def backward(self, step: int) -> dict[str, float]:
        loss, _ = self._batches.loss(step)
        self._team.finish(loss)
        return {"loss": sum(self._team.each(loss.item))}


class ReferenceBatches:
    """An endless stream of batches of the training captions."""

    def __init__(
        self, model: Captioner, images: ImageSet, batch_size: int, max_length: int, seed: int, team: Team
    ) -> None:
        self._model, self._images, self._batch_size, self._seed, self._team = model, images, batch_size, seed, team
        captions = [caption for example in images.examples for caption in example.captions]
        self._image_rows = np.arange(len(images.examples)).repeat([len(each.captions) for each in images.examples])
        self._tokens = np.full((len(captions), max_length), END, np.int32)
        for row, caption in enumerate(captions):
            # A caption that is cut short loses its end token, so the model is never taught to stop mid-sentence.
            tokens = model.vocabulary.encode(caption)[:max_length]
            self._tokens[row, : len(tokens)] = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def loss(self, step: int) -> tuple[Tensor, Tensor]:
        """This learner's part of batch number `step`'s loss per token, with dropout; and its tokens per caption."""
        model = self._model.train()
        self._team.diverge()
        rows = batch_rows(self._seed, len(self._tokens), self._batch_size, step)
        batch = Captions(torch.from_numpy(self._tokens[rows]).to(model.device, torch.long))
        own, tokens = self._team.share(len(rows)), batch.mask.sum(1)
        with autocast(model.device):
            state = model.encode(self._images.features(self._image_rows[rows[own]]))
            loss = cross_entropy_loss(model, state, Captions(batch.tokens[own]))
        return loss * (tokens[own].sum() / tokens.sum()), tokens.sum() / len(rows)
