"""The cross-entropy stage: predict each word of a reference from the words before it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.losses import cross_entropy_loss
from capcritic.learner.policies.captioner import Captioner
from capcritic.learner.policies.decoding import Captions
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.settings import StageSettings, XeSettings
from capcritic.learner.training.team import ALONE, Team


class CrossEntropy:
    name = "xe"
    headline = "loss"

    def __init__(
        self, model: Captioner, images: ImageSet, settings: XeSettings, max_length: int, seed: int, team: Team = ALONE
    ) -> None:
        self._team, seed = team, derive_seed(seed, self.name)
        self._batches = ReferenceBatches(model, images, settings, max_length, seed, team)
        self.steps_per_epoch = math.ceil(len(self._batches) / settings.batch_size)
        self.share_cut_off = self._batches.share_cut_off
        self.total_steps = math.ceil(settings.epochs * self.steps_per_epoch)

    def backward(self, step: int) -> dict[str, float]:
        last_term, loss = self._batches.last_term(step)
        self._team.finish(last_term)
        return {"loss": sum(self._team.each(lambda: loss.per_token))}


class Loss(NamedTuple):
    """One learner's share of a batch's loss."""

    per_token: float
    weighted: float


class ReferenceBatches:
    """An endless stream of batches of the training captions."""

    def __init__(
        self, model: Captioner, images: ImageSet, settings: StageSettings, max_length: int, seed: int, team: Team
    ) -> None:
        self._model, self._images, self._settings, self._seed, self._team = model, images, settings, seed, team
        captions = [caption for example in images.examples for caption in example.captions]
        self._image_rows = np.arange(len(images.examples)).repeat([len(each.captions) for each in images.examples])
        self._tokens = np.full((len(captions), max_length), END, np.int32)
        for row, caption in enumerate(captions):
            # A caption that is cut short loses its end token, so the model is never taught to stop mid-sentence.
            tokens = model.vocabulary.encode(caption)[:max_length]
            self._tokens[row, : len(tokens)] = tokens
        self.share_cut_off = float((self._tokens[:, -1] != END).mean())

    def __len__(self) -> int:
        return len(self._tokens)

    def last_term(self, step: int, caption_weight: float | None = None) -> tuple[Tensor, Loss]:
        """The loss of this learner's last micro-batch at `step`, for `Team.finish`. Earlier ones add their gradients.

        The loss is a mean over the batch's tokens; or with `caption_weight`, that times a mean over its captions.
        """
        model, team = self._model.train(), self._team
        team.diverge()
        rows = batch_rows(self._seed, len(self._tokens), self._settings.batch_size, step)
        batch = Captions(torch.from_numpy(self._tokens[rows]).to(model.device, torch.long))
        tokens = batch.mask.sum(1)
        weight = 1.0 if caption_weight is None else caption_weight * int(tokens.sum()) / len(rows)
        per_token: list[float] = []

        def term(own: NDArray[np.int64]) -> Tensor:
            with autocast(model.device):
                state = model.encode(self._images.features(self._image_rows[rows[own]]))
                loss = cross_entropy_loss(model, state, Captions(batch.tokens[own]))
            loss = loss * (tokens[own].sum() / tokens.sum())
            per_token.append(loss.item())
            return weight * loss

        *earlier, last = np.array_split(np.arange(len(rows))[team.share(len(rows))], self._settings.micro_batches)
        for own in earlier:
            team.accumulate(term(own))
        return term(last), Loss(sum(per_token), weight * sum(per_token))
