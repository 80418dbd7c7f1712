"""Finds how long a pretrained model's captions are, so that the length limit does not cut them off."""

import math
from collections.abc import Sequence

import torch

from capcritic.common.dataset import Example
from capcritic.embedder.devices import autocast
from capcritic.embedder.images.files import open_image
from capcritic.learner.policies.decoding import sample
from capcritic.learner.saved_model import SavedModel

LONGEST_FITTED = 512
_PHOTOS = 6
_SAMPLES = 3
# A few samples show the usual length, and thousands have a longer tail.
_HEADROOM = 1.25


@torch.no_grad()
def room_for_its_captions(
    model: SavedModel, examples: Sequence[Example], usual: int, temperature: float, seed: int
) -> int:
    """The limit in tokens: `usual`, unless samples of some of these photos need more."""
    captioner = model.captioner.eval()
    most = int(min(LONGEST_FITTED, captioner.longest_caption))
    reader = model.readers()["image"]
    torch.manual_seed(seed)
    lengths: list[int] = []
    for example in examples[:: math.ceil(len(examples) / _PHOTOS)]:
        features = reader.features([reader.opened(open_image(example.path))])
        with autocast(captioner.device):
            samples = sample(captioner, captioner.encode(features), most, copies=_SAMPLES, temperature=temperature)
        lengths += samples.mask.sum(1).tolist()
    # The longest may be a sample that loops, which no limit would let end.
    needed = sorted(lengths)[-2]
    return usual if needed <= usual else min(math.ceil(_HEADROOM * needed), most)
