"""A small set of references in the tiny text encoder's vocabulary, and scoring requests for its images."""

import json
import random

from tiny_text import sentences


def _generate_references():
    rng = random.Random(0)
    references = {}
    for image_id in range(120):
        references[str(image_id)] = [f"{text.capitalize()}." for text in sentences(rng, 4)]
    return references


REFERENCES = _generate_references()
COMPILED = {"cider": 1, "bleu_4": 0.5, "rouge_l": 2, "chrf": 1, "ending_penalty": 0.3, "repetition_penalty": 0.2}
"""The weights of a mix of rewards that need no model."""


def write_references(folder):
    """Writes `REFERENCES` to a JSON file in `folder`, and returns its path."""
    path = folder / "references.json"
    path.write_text(json.dumps(REFERENCES))
    return path


def items(count, seed=1, captions=3):
    """Returns the items of a scoring request: `count` different images, with random captions for each."""
    rng = random.Random(seed)
    image_ids = rng.sample(list(REFERENCES), count)
    return [{"image_id": image_id, "captions": sentences(rng, captions)} for image_id in image_ids]


def rewards_of(answer):
    """Returns the rewards of all the captions in a scoring response, as one flat list."""
    rewards = []
    for item in answer.items:
        rewards.extend(item.rewards)
    return rewards
