"""Measures the time of capcritic's RL step on SmolVLM, against TRL's GRPOTrainer.

Both have the same model, LoRA adapter, photos, number of samples, reward and threads.

Usage: python -m benchmarks.grpo_speed FLICKR8K OUT [STEPS], or `make bench-grpo DATA=path/to/flickr8k`.
"""

import sys
import time
from pathlib import Path
from statistics import fmean

import capcritic
from benchmarks.fine_tuning import write_photo_folder
from capcritic.common.readers.examples import read_examples
from capcritic.learner.training.run_log import RunLog
from capcritic.services.train.run_folder import RunFolder
from examples.grpo_with_trl import MAX_CAPTION_TOKENS, MODEL, SAMPLES_PER_PHOTO, build_trainer

PHOTOS_PER_STEP = 2
VALIDATION_PHOTOS = 2
DEFAULT_STEPS = 3


def time_capcritic(out: Path, steps: int) -> tuple[float, float]:
    """Trains with capcritic, and returns the mean seconds of a step and the total seconds spent encoding photos."""
    settings = {
        "rl.steps": steps,
        "rl.batch_size": PHOTOS_PER_STEP,
        "rl.samples": SAMPLES_PER_PHOTO,
        "rl.temperature": 1,
        "decoding.max_length": MAX_CAPTION_TOKENS,
        "rl.log_every": 1,
    }
    run = capcritic.train(
        out / "photos",
        out=out / "ours",
        val=out / "val",
        cache=out / "cache",
        model=MODEL,
        skip_xe=True,
        backend="inline",
        settings=settings,
        overrides=["report.rewards=[]"],
    )

    step_seconds = [record["step_seconds"] for record in RunLog(run.path).records("rl") if "step_seconds" in record]
    encoding_seconds = RunFolder(run.path).record.seconds["features"]
    return fmean(step_seconds), encoding_seconds


def time_trl(out: Path, steps: int) -> float:
    """Trains with TRL, and returns the mean seconds of a step."""
    trainer = build_trainer(out / "photos", out / "trl", model=MODEL, steps=steps, photos_per_step=PHOTOS_PER_STEP)
    started = time.perf_counter()
    trainer.train()
    return (time.perf_counter() - started) / steps


def main() -> None:
    flickr8k = Path(sys.argv[1])
    out = Path(sys.argv[2])
    steps = int(sys.argv[3]) if len(sys.argv) > 3 else DEFAULT_STEPS

    examples = read_examples(flickr8k)
    training_photos = PHOTOS_PER_STEP * steps
    total_photos = training_photos + VALIDATION_PHOTOS
    write_photo_folder(out / "photos", examples[:training_photos], captions_per_photo=5)
    write_photo_folder(out / "val", examples[training_photos:total_photos], captions_per_photo=5)

    step_seconds, encoding_seconds = time_capcritic(out, steps)
    trl_seconds = time_trl(out, steps)

    # capcritic encodes each photo once, before training, but TRL's step includes that work. So both ratios are shown.
    seconds_per_photo = encoding_seconds / total_photos
    seconds_with_encoding = step_seconds + PHOTOS_PER_STEP * seconds_per_photo
    print(f"Seconds a step of {PHOTOS_PER_STEP} photos with {SAMPLES_PER_PHOTO} samples each. TRL: {trl_seconds:.1f}.")
    print(
        f"capcritic: {step_seconds:.1f} ({trl_seconds / step_seconds:.1f} times as fast), or with the photos' first "
        f"encoding, {seconds_with_encoding:.1f} ({trl_seconds / seconds_with_encoding:.1f} times)."
    )


if __name__ == "__main__":
    main()
