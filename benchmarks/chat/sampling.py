"""Times the sampling of 32 long captions from SmolVLM with LoRA, against transformers' `generate`.

Both are given the photos' features, so the vision encoder is left out.

Usage: python -m benchmarks.chat.sampling FLICKR8K
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.chat.random_model import PHOTOS_PER_STEP, SAMPLES_PER_PHOTO
from benchmarks.chat.smolvlm import CAPTION_LENGTH, load_smolvlm
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.devices import retain_freed_memory
from capcritic.embedder.images.files import open_image
from capcritic.learner.data.chat_features import compute_chat_features
from capcritic.learner.policies.captioner import Features
from capcritic.learner.policies.decoding import draw_uniforms
from capcritic.learner.policies.large_captioner import sample_in_parts
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner
from capcritic.learner.policies.pretrained.chat_vision import build_model_inputs

TEMPERATURE = 0.7
ROUNDS = 2


def sample_with_capcritic(captioner: ChatCaptioner, features: Features) -> None:
    uniforms = draw_uniforms(captioner, PHOTOS_PER_STEP * SAMPLES_PER_PHOTO, CAPTION_LENGTH)
    with retain_freed_memory(captioner.device):  # Training runs in this context.
        parts = sample_in_parts(captioner, features, uniforms, copies=SAMPLES_PER_PHOTO, temperature=TEMPERATURE)
    assert all(samples.mask.all() for samples in parts)


def sample_with_generate(captioner: ChatCaptioner, features: Features, **options: Any) -> None:
    inputs = build_model_inputs(features, pad_id=captioner.vocabulary.end_id, dtype=torch.float32)
    ids = captioner.model.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        temperature=TEMPERATURE,
        num_return_sequences=SAMPLES_PER_PHOTO,
        min_new_tokens=CAPTION_LENGTH,
        max_new_tokens=CAPTION_LENGTH,
        **options,
    )
    assert ids.shape == (PHOTOS_PER_STEP * SAMPLES_PER_PHOTO, inputs["input_ids"].shape[1] + CAPTION_LENGTH)


def main() -> None:
    chat_model = load_smolvlm()
    tower = chat_model.tower
    examples = read_examples(Path(sys.argv[1]))[:PHOTOS_PER_STEP]
    features = compute_chat_features(tower, [tower.preprocess(open_image(example.path)) for example in examples])

    samplers: dict[str, Callable[[ChatCaptioner, Features], None]] = {
        "generate": sample_with_generate,
        "generate with a static cache": partial(sample_with_generate, cache_implementation="static"),
        "capcritic": sample_with_capcritic,
    }
    seconds = dict.fromkeys(samplers, float("inf"))
    for _ in range(ROUNDS):
        for title, sampler in samplers.items():
            started = time.perf_counter()
            sampler(chat_model.captioner, features)
            seconds[title] = min(seconds[title], time.perf_counter() - started)

    captions = PHOTOS_PER_STEP * SAMPLES_PER_PHOTO
    print(f"{captions} captions of {CAPTION_LENGTH} tokens, on {torch.get_num_threads()} thread(s)")
    for title, best in seconds.items():
        print(f"{title:30}{best:7.1f} s{seconds['generate'] / best:7.2f} times as fast as generate")


if __name__ == "__main__":
    main()
