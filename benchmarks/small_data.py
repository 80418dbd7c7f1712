"""The fitted defaults against settings chosen by hand, on small parts of Flickr8k.

Usage: python -m benchmarks.small_data FLICKR8K OUT. It goes on from where it was stopped.
"""

import json
import random
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from capcritic.common.dataset import Example, fill_splits
from capcritic.common.readers.examples import read_examples
from capcritic.learner.saved_model import find_model
from capcritic.services.cli.main import app
from capcritic.services.report.history import History

SHAPES = ((150, 5), (300, 1))
DRAWS = (1, 2, 3)
# The rules were tuned on the photos before this one. A run's own 15 validation photos can decide little, so these
# many others take the place of its test split.
FIRST_PHOTO, OTHER_PHOTOS = 2500, 500
UNGUARDED = ("decoding.no_repeat=0", "decoding.never_last=[]", "decoding.unseen_cost=0")
SETTINGS = {
    "default": (),
    "longer": ("xe.epochs=45", "decoding.unseen_cost=0", "model.dropout=0.3", "model.min_word_count=3", "rl.steps=0"),
    "larger-batches": ("xe.batch_size=32", "xe.lr=2e-3", "xe.epochs=25", "rl.steps=300", "rl.lr=1e-4"),
    "unguarded": (*UNGUARDED, "xe.epochs=25", "model.dropout=0.2", "rl.steps=0"),
}


def write_data(path: Path, photos: list[Example], count: int, captions: int, draw: int) -> None:
    own = random.Random(draw).sample(photos[OTHER_PHOTOS:], count)
    own = fill_splits([replace(each, captions=each.captions[:captions], split=None) for each in own], seed=0)
    examples = [each for each in own if each.split != "test"]
    examples += [replace(each, split="test") for each in photos[:OTHER_PHOTOS]]
    rows = [{"image": str(each.path.absolute()), "captions": each.captions, "split": each.split} for each in examples]
    path.write_text(json.dumps(rows))


def summary(run: Path) -> str:
    history, best = History(run, ""), find_model(run).name
    assert history.record.results and history.findings
    scores, style = history.record.results[best], history.findings.splits["test"].style[best]
    return (
        f"{run.name:24} {best} {scores['val']['cider']:10.3f} {scores['test']['cider']:6.3f}"
        f"{style['bad_endings']:12.1%}{style['repetition']:11.1%}{sum(history.seconds.values()) / 60:8.1f}"
    )


def main() -> None:
    flickr8k, out = map(Path, sys.argv[1:])
    photos = [each for each in read_examples(flickr8k) if each.split == "train"][FIRST_PHOTO:]
    out.mkdir(parents=True, exist_ok=True)
    print(f"{'':27} validation  other bad endings repetition minutes")
    for draw in DRAWS:
        for count, captions in SHAPES:
            write_data(data := out / f"{count}x{captions}-{draw}.json", photos, count, captions, draw)
            for name, settings in SETTINGS.items():
                run = out / f"{data.stem}-{name}"
                arguments = ["train", str(data), f"--out={run}", "--rewards=inline"]
                with redirect_stdout(sys.stderr):
                    app([*arguments, *(f"--set={each}" for each in settings)], standalone_mode=False)
                print(summary(run), flush=True)


if __name__ == "__main__":
    main()
