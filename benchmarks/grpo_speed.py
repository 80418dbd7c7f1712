"""Our RL step beside TRL's GRPOTrainer, on the same model, adapter, photos, samples, reward and threads.

Usage: python -m benchmarks.grpo_speed FLICKR8K OUT [STEPS]. Each of the two trains on the same few photos.
"""

import sys
import time
from pathlib import Path
from statistics import fmean

import capcritic
from benchmarks.fine_tuning import write_folder
from capcritic.common.readers.examples import read_examples
from capcritic.learner.training.run_log import RunLog
from capcritic.services.train.run_folder import RunFolder
from examples.grpo_with_trl import MODEL, SAMPLES, trainer_for

PHOTOS_IN_A_STEP = 2


def main() -> None:
    flickr8k, out = map(Path, sys.argv[1:3])
    steps, examples = int((sys.argv[3:] or ["3"])[0]), read_examples(flickr8k)
    photos = PHOTOS_IN_A_STEP * steps
    write_folder(out / "photos", examples[:photos], 5)
    write_folder(out / "val", examples[photos : photos + 2], 5)

    settings = {"rl.steps": steps, "rl.batch_size": PHOTOS_IN_A_STEP, "rl.samples": SAMPLES, "rl.temperature": 1}
    settings |= {"decoding.max_length": 40, "rl.log_every": 1}
    places = {"out": out / "ours", "val": out / "val", "cache": out / "cache"}
    options = {"model": MODEL, "skip_xe": True, "backend": "inline", "overrides": ["report.rewards=[]"]}
    run = capcritic.train(out / "photos", settings=settings, **places, **options)  # type: ignore[arg-type]
    logged = [line for line in RunLog(run.path).records("rl") if "step_seconds" in line]
    ours = fmean(line["step_seconds"] for line in logged)
    a_photo = RunFolder(run.path).record.seconds["features"] / (photos + 2)

    trainer = trainer_for(out / "photos", out / "trl", MODEL, steps, PHOTOS_IN_A_STEP)
    started = time.perf_counter()
    trainer.train()
    theirs = (time.perf_counter() - started) / steps

    first_pass = ours + PHOTOS_IN_A_STEP * a_photo
    print(f"Seconds a step of {PHOTOS_IN_A_STEP} photos with {SAMPLES} samples each. TRL: {theirs:.1f}.")
    print(f"capcritic: {ours:.1f} ({theirs / ours:.1f} times as fast), or with the photos' first encoding,", end=" ")
    print(f"{first_pass:.1f} ({theirs / first_pass:.1f} times).")


if __name__ == "__main__":
    main()
