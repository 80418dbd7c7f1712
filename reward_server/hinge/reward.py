"""The reward itself: how far a caption is from outranking unpaired samples by the margin. 0 is the best."""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RequestError, RewardError
from capcritic.embedder.sentences import Vectors
from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.hinge.ranking import as_embedded
from capcritic.reward_server.hinge.settings import RankingSettings
from capcritic.reward_server.reference_set import ReferenceSet


class HingeReward:
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        ranking, embedder = references.ranking, candidates.embedder
        if ranking is None or embedder is None:
            raise RewardError(f"Reference set {references.name} was not prepared for the hinge reward.")
        ranker, count = ranking.ranker, len(candidates.captions)
        images, owners = np.unique(candidates.images, return_inverse=True)
        texts = [as_embedded(caption, references.tokenizer) for caption in candidates.captions]
        truths = [ranking.references_of(image) for image in images]
        sizes = [*map(len, truths)]

        placed = ranker.space.place(
            embedder.embed(texts, [*chain.from_iterable(truths)]),
            None if ranking.images is None else ranking.images[images],
            np.append(owners, np.arange(len(images)).repeat(sizes)),
        )
        placed[:count][[not text for text in texts]] = 0  # Saying nothing points nowhere.
        to_bank = (placed.swapaxes(0, 1) @ ranker.bank.transpose(1, 2, 0)).swapaxes(0, 1)

        unpaired = [
            (ranking.bank_images != image) & [text not in own for text in ranker.bank_texts]
            for image, own in zip(images, map(set, truths), strict=True)
        ]
        if not all(each.any() for each in unpaired):
            raise RequestError("The hinge reward's bank holds only an image's own captions. Raise hinge.bank.")
        starts, rewards = np.cumsum([count, *sizes]), np.empty(count)
        for row, owner in enumerate(owners):
            own, others = slice(starts[owner], starts[owner + 1]), unpaired[owner]
            paired = np.einsum("gld,ld->gl", placed[own], placed[row])
            rewards[row] = _hinge(paired, to_bank[own][..., others], to_bank[row][..., others], ranker.settings)
        return rewards


def _hinge(paired: Vectors, truth_to_bank: Vectors, caption_to_bank: Vectors, settings: RankingSettings) -> float:
    """From cosines: of the caption with its references [references, layers], and of each with the bank."""
    over_bank = np.mean if settings.unpaired == "mean" else np.max
    shortfall = settings.margin - paired[:, :, None].astype(np.float64)
    losses = (over_bank(np.maximum(shortfall + cosines, 0), axis=2) for cosines in (truth_to_bank, caption_to_bank))
    return 0.0 - float(np.mean(sum(losses)))
