"""Measures the time of capcritic's RL step on SmolVLM's long captions, against TRL's GRPOTrainer.

Both have the same model, LoRA adapter, photos, number of samples, caption length, reward and threads. Each step has
new photos, and capcritic's time includes encoding them.

Usage: python -m benchmarks.chat.against_trl FLICKR8K OUT [STEPS], or `make bench-grpo DATA=path/to/flickr8k`.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.chat.smolvlm import CAPTION_LENGTH, MODEL, load_smolvlm
from benchmarks.corpus import inline_backend, prepare_reference_set
from benchmarks.fine_tuning import write_photo_folder
from capcritic.common.dataset import Example
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.devices import retain_freed_memory
from capcritic.embedder.images.files import check_image
from capcritic.learner.data.chat_features import cached_chat_images
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.settings import RlSettings
from examples.grpo_with_trl import build_trainer

PHOTOS_PER_STEP = 2
SAMPLES_PER_PHOTO = 8
DEFAULT_STEPS = 3


def time_capcritic(examples: Sequence[Example], out: Path, steps: int) -> tuple[float, float]:
    """Returns the seconds that capcritic spends on encoding the photos, and on the steps."""
    chat_model = load_smolvlm()
    captioner = chat_model.captioner
    references = prepare_reference_set({str(example.image_id): example.captions for example in examples})
    optimizer = torch.optim.Adam(captioner.parameters(), lr=5e-5, fused=True)

    started = time.perf_counter()
    photos = [CaptionedPhoto(example, check_image(example.path)) for example in examples]
    images = cached_chat_images(photos, chat_model.tower, out / "cache", label="Features")
    encoded = time.perf_counter()

    settings = RlSettings(batch_size=PHOTOS_PER_STEP, samples=SAMPLES_PER_PHOTO, temperature=1)
    rewards = inline_backend(references)
    objective = Reinforce(captioner, images, settings, CAPTION_LENGTH, 0, rewards, reference_set=references.name)
    with retain_freed_memory(captioner.device):
        for step in range(steps):
            optimizer.zero_grad()
            objective.backward(step)
            optimizer.step()
    return encoded - started, time.perf_counter() - encoded


def time_trl(examples: Sequence[Example], out: Path, steps: int) -> float:
    """Returns the seconds that TRL spends on the steps."""
    write_photo_folder(out / "photos", examples, captions_per_photo=5)
    trainer = build_trainer(
        out / "photos",
        out / "trl",
        MODEL,
        max_steps=steps,
        per_device_train_batch_size=SAMPLES_PER_PHOTO,
        gradient_accumulation_steps=PHOTOS_PER_STEP,
        num_generations=SAMPLES_PER_PHOTO,
        max_completion_length=CAPTION_LENGTH,
        generation_kwargs={"min_new_tokens": CAPTION_LENGTH},
        save_strategy="no",
    )
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started


def main() -> None:
    out = Path(sys.argv[2])
    steps = int(sys.argv[3]) if len(sys.argv) > 3 else DEFAULT_STEPS
    examples = read_examples(Path(sys.argv[1]))[: PHOTOS_PER_STEP * steps]

    encoding_seconds, step_seconds = time_capcritic(examples, out, steps)
    our_seconds = encoding_seconds + step_seconds
    print(f"{PHOTOS_PER_STEP} photos with {SAMPLES_PER_PHOTO} samples of {CAPTION_LENGTH} tokens each")
    print(
        f"capcritic: {our_seconds / steps:.1f} s a step, of which {encoding_seconds / steps:.1f} s encode", flush=True
    )

    trl_seconds = time_trl(examples, out, steps)
    print(f"TRL: {trl_seconds / steps:.1f} s a step. capcritic is {trl_seconds / our_seconds:.1f} times as fast.")


if __name__ == "__main__":
    main()
