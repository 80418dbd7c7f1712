"""Measures how long a pretrained model's captions are, so that the length limit does not cut them off."""

import math
from collections.abc import Sequence

import torch

from capcritic.common.dataset import Example
from capcritic.embedder.images.files import open_image
from capcritic.learner.policies.captions import join_captions
from capcritic.learner.policies.decoding import draw_uniforms
from capcritic.learner.policies.large_captioner import sample_in_parts
from capcritic.learner.saved_model import SavedModel

MAX_FITTED_LENGTH = 512
"""The highest length limit, in tokens, that is chosen automatically."""
_PHOTOS = 6
_SAMPLES_PER_PHOTO = 3
# A few samples show the usual length, and the thousands that training draws have a longer tail.
_HEADROOM = 1.25


@torch.no_grad()
def fit_length_limit(
    model: SavedModel, examples: Sequence[Example], default_limit: int, temperature: float, seed: int
) -> int:
    """Returns a length limit in tokens: `default_limit`, unless the model's samples for a few photos need more."""
    captioner = model.captioner.eval()
    max_length = int(min(MAX_FITTED_LENGTH, captioner.max_caption_tokens))
    extractor = model.feature_extractors()["image"]
    chosen = examples[:: math.ceil(len(examples) / _PHOTOS)]
    features = extractor.extract([extractor.preprocess(open_image(example.path)) for example in chosen])

    torch.manual_seed(seed)
    uniforms = draw_uniforms(captioner, len(chosen) * _SAMPLES_PER_PHOTO, max_length)
    parts = sample_in_parts(captioner, features, uniforms, copies=_SAMPLES_PER_PHOTO, temperature=temperature)
    lengths = join_captions(parts).mask.sum(1).tolist()

    # The longest is left out, since it may be a sample that loops, which no limit would let end.
    second_longest = sorted(lengths)[-2]
    if second_longest <= default_limit:
        return default_limit
    return min(math.ceil(_HEADROOM * second_longest), max_length)
