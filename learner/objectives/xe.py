"""The cross-entropy (XE) stage: predict each token of a reference caption from the tokens before it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capcritic.embedder.devices import autocast
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.losses import cross_entropy_loss, cross_entropy_of_part
from capcritic.learner.objectives.samples import TrainingSample
from capcritic.learner.policies.captioner import Captioner
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.large_captioner import LargeCaptioner
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.randomness import batch_rows, derive_seed
from capcritic.learner.settings import StageSettings, XeSettings
from capcritic.learner.training.learner_group import SINGLE_LEARNER, LearnerGroup


class CrossEntropy:
    """The XE objective, whose loss is the mean negative log-likelihood per token of a batch of references."""

    name = "xe"
    progress_metric = "loss"

    def __init__(
        self,
        model: Captioner,
        images: ImageSet,
        settings: XeSettings,
        max_length: int,
        seed: int,
        learners: LearnerGroup = SINGLE_LEARNER,
    ) -> None:
        self._learners = learners
        self._batches = ReferenceBatches(
            model, images, settings, max_length=max_length, seed=derive_seed(seed, self.name), learners=learners
        )
        self.truncated_fraction = self._batches.truncated_fraction
        self.steps_per_epoch = math.ceil(len(self._batches) / settings.batch_size)
        self.total_steps = math.ceil(settings.epochs * self.steps_per_epoch)

    def latest_samples(self) -> list[TrainingSample]:
        return []

    def backward(self, step: int) -> dict[str, float]:
        """Computes the gradient of update number `step`, and returns its loss."""
        loss = self._batches.backward_all_but_last(step)
        self._learners.backward_and_sync(loss.last_term)
        loss_by_learner = self._learners.all_gather(lambda: loss.per_token)
        return {"loss": sum(loss_by_learner)}


class XeLoss(NamedTuple):
    """One learner's share of a batch's cross-entropy loss."""

    last_term: Tensor
    """The weighted loss of the last micro-batch, whose backward pass is left to the caller."""
    per_token: float
    """This learner's share of the mean loss per token, over all of its micro-batches."""
    weighted: float
    """The same share, with the weight that it has in the gradient."""


class _MicroBatch(NamedTuple):
    """One micro-batch of reference captions."""

    indices: NDArray[np.int64]
    """The captions' places in the batch."""
    mean_loss: Callable[[Captions], Tensor]
    """A function from those captions to their mean loss per token."""


class ReferenceBatches:
    """An endless stream of batches of the training captions, with their cross-entropy loss."""

    def __init__(
        self,
        model: Captioner,
        images: ImageSet,
        settings: StageSettings,
        *,
        max_length: int,
        seed: int,
        learners: LearnerGroup,
    ) -> None:
        self._model = model
        self._images = images
        self._settings = settings
        self._seed = seed
        self._learners = learners

        captions: list[str] = []
        for example in images.examples:
            captions.extend(example.captions)
        captions_per_image = [len(example.captions) for example in images.examples]
        self._image_rows = np.arange(len(images.examples)).repeat(captions_per_image)

        self._tokens = np.full((len(captions), max_length), END, np.int32)
        for row, caption in enumerate(captions):
            # A truncated caption loses its end token, so the model is never taught to stop mid-sentence.
            tokens = model.vocabulary.encode(caption)[:max_length]
            self._tokens[row, : len(tokens)] = tokens
        self.truncated_fraction = float((self._tokens[:, -1] != END).mean())

    def __len__(self) -> int:
        return len(self._tokens)

    def backward_all_but_last(self, step: int, caption_weight: float | None = None) -> XeLoss:
        """Computes this learner's loss at `step`, and accumulates the gradients of all micro-batches but the last.

        The loss is a mean over the batch's tokens. If `caption_weight` is given, it is that weight times the mean over
        the batch's captions of each caption's summed loss.
        """
        model = self._model.train()
        self._learners.reseed_by_rank()

        rows = batch_rows(self._seed, len(self._tokens), self._settings.batch_size, step)
        batch = Captions(torch.from_numpy(self._tokens[rows]).to(model.device, torch.long))
        lengths = batch.mask.sum(1)
        weight = 1.0 if caption_weight is None else caption_weight * int(lengths.sum()) / len(rows)
        loss_shares: list[float] = []

        def weighted_loss(micro_batch: _MicroBatch) -> Tensor:
            with autocast(model.device):
                mean_loss = micro_batch.mean_loss(Captions(batch.tokens[micro_batch.indices]))
            loss_share = mean_loss * (lengths[micro_batch.indices].sum() / lengths.sum())
            loss_shares.append(loss_share.item())
            return weight * loss_share

        local_indices = np.arange(len(rows))[self._learners.shard(len(rows))]
        *earlier_batches, last_batch = self._split(batch, self._image_rows[rows], local_indices)
        for micro_batch in earlier_batches:
            self._learners.backward(weighted_loss(micro_batch))
        last_term = weighted_loss(last_batch)

        per_token = sum(loss_shares)
        return XeLoss(last_term=last_term, per_token=per_token, weighted=weight * per_token)

    def _split(self, batch: Captions, image_rows: NDArray[np.int64], indices: NDArray[np.int64]) -> list[_MicroBatch]:
        """Cuts the batch's captions at `indices` into micro-batches. A large model may need more of them."""
        model = self._model
        if isinstance(model, LargeCaptioner):
            features = self._images.features(image_rows[indices])
            parts = model.training_parts(features, Captions(batch.tokens[indices]), self._settings.micro_batches)
            return [_MicroBatch(indices[part.captions], partial(cross_entropy_of_part, model, part)) for part in parts]

        def mean_loss(rows: NDArray[np.int64], captions: Captions) -> Tensor:
            return cross_entropy_loss(model, model.encode(self._images.features(rows)), captions)

        micro_batches = np.array_split(indices, self._settings.micro_batches)
        return [_MicroBatch(micro_batch, partial(mean_loss, image_rows[micro_batch])) for micro_batch in micro_batches]
