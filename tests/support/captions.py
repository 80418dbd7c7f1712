"""A small corpus in the tiny encoder's words, and requests on it."""

import json
import random

from tiny_text import sentences

_rng = random.Random(0)
REFERENCES = {str(image): [f"{text.capitalize()}." for text in sentences(_rng, 4)] for image in range(120)}
COMPILED = {"cider": 1, "bleu_4": 0.5, "rouge_l": 2, "chrf": 1, "ending_penalty": 0.3, "repetition_penalty": 0.2}


def write_references(folder):
    path = folder / "references.json"
    path.write_text(json.dumps(REFERENCES))
    return path


def items(count, seed=1, captions=3):
    rng = random.Random(seed)
    return [{"image_id": image, "captions": sentences(rng, captions)} for image in rng.sample(list(REFERENCES), count)]


def rewards_of(answer):
    return [reward for item in answer.items for reward in item.rewards]
