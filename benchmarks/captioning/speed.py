"""Times SmolVLM's greedy captions against transformers' pipeline, and shows what share the vision tower takes.

Usage: python -m benchmarks.captioning.speed PHOTOS [COUNT]

Both sides leave tiling off, and neither's time includes loading the model.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

import capcritic
from capcritic.embedder.images.files import find_image_files
from capcritic.embedder.prompts import SHORT_PROMPT

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOKENS = 40
PHOTO_COUNT = 96
PIPELINE_BATCH_SIZES = (4, 16)
PHOTOS_FOR_CHOOSING = 16


@contextmanager
def timing_vision_tower() -> Iterator[list[float]]:
    """Yields a list that gets the seconds of each pass through any vision tower."""
    seconds: list[float] = []

    def is_tower(module: torch.nn.Module) -> bool:
        return type(module).__name__.endswith("VisionTransformer")

    def before(module: torch.nn.Module, _: Any) -> None:
        if is_tower(module):
            seconds.append(-time.perf_counter())

    def after(module: torch.nn.Module, *_: Any) -> None:
        if is_tower(module):
            seconds[-1] += time.perf_counter()

    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(before), hooks.register_module_forward_hook(after):
        yield seconds


class Pipeline:
    """transformers' `image-text-to-text` pipeline, as a user would call it."""

    def __init__(self) -> None:
        self._pipeline: Any = transformers.pipeline("image-text-to-text", MODEL, dtype=torch.float32, device="cpu")
        processor: Any = self._pipeline.processor
        processor.image_processor.do_image_splitting = False
        processor.tokenizer.padding_side = "left"

    def caption(self, photos: list[Path], batch_size: int) -> list[str]:
        chats = []
        for photo in photos:
            content = [{"type": "image", "path": str(photo)}, {"type": "text", "text": SHORT_PROMPT}]
            chats.append([{"role": "user", "content": content}])
        outputs = self._pipeline(text=chats, batch_size=batch_size, max_new_tokens=MAX_TOKENS, return_full_text=False)
        return [output[0]["generated_text"].strip() for output in outputs]

    def seconds_for(self, photos: list[Path], batch_size: int) -> float:
        started = time.perf_counter()
        self.caption(photos, batch_size)
        return time.perf_counter() - started


def main() -> None:
    count = int(sys.argv[2]) if len(sys.argv) > 2 else PHOTO_COUNT
    photos = find_image_files(Path(sys.argv[1]))[:count]
    ours = capcritic.load_captioner(MODEL, device="cpu")
    pipeline = Pipeline()

    trial_seconds = {size: pipeline.seconds_for(photos[:PHOTOS_FOR_CHOOSING], size) for size in PIPELINE_BATCH_SIZES}
    batch_size = min(trial_seconds, key=lambda size: trial_seconds[size])
    print(f"The pipeline's seconds for {PHOTOS_FOR_CHOOSING} photos, by batch size: {trial_seconds}")

    sides = {
        "pipeline": lambda: pipeline.caption(photos, batch_size),
        "capcritic": lambda: ours.caption(photos, max_length=MAX_TOKENS),
    }
    captions = {}
    seconds = {}
    for name, caption_all in sides.items():
        with timing_vision_tower() as tower_seconds:
            started = time.perf_counter()
            captions[name] = caption_all()
            seconds[name] = time.perf_counter() - started
        print(f"{name}: {seconds[name]:.1f} s, of which the vision tower takes {sum(tower_seconds):.1f}", flush=True)

    equal_count = sum(a == b for a, b in zip(*captions.values(), strict=True))
    print(
        f"Speed-up {seconds['pipeline'] / seconds['capcritic']:.2f}. {equal_count} of {len(photos)} captions are equal."
    )


if __name__ == "__main__":
    main()
