"""Joins a pretrained image encoder to a pretrained language model, and trains it on part of a data set.

Usage: python -m benchmarks.fine_tuning DATA FOLDER [OPTIONS_OF_TRAIN]. It resumes if it is run again.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from capcritic.common.files import replacing_folder
from capcritic.common.readers import read_examples

ENCODER, DECODER = "facebook/dinov2-small", "distilbert/distilgpt2"
SIDE = 98  # 49 patches. On a CPU, attending to 256 would be most of the cost.
IMAGES = {"train": 2000, "val": 250}
SETTINGS = """
    decoding.beam=1 decoding.max_length=22 xe.epochs=0.4 xe.batch_size=16 xe.lr=2e-4
    rl.steps=70 rl.lr=2e-5 rl.validate_every=70 rl.log_every=5
""".split()


def join(folder: Path) -> None:
    torch.manual_seed(0)  # Of the cross-attention layers, which are new.
    encoder = transformers.AutoModel.from_pretrained(ENCODER)
    decoder = transformers.AutoModelForCausalLM.from_pretrained(DECODER, add_cross_attention=True)
    transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(DECODER).save_pretrained(folder)
    size, crop = {"shortest_edge": SIDE}, {"height": SIDE, "width": SIDE}
    transformers.AutoImageProcessor.from_pretrained(ENCODER, size=size, crop_size=crop).save_pretrained(folder)


def write_part(data: Path, listing: Path) -> None:
    examples = read_examples(data)
    rows = (
        {"image": str(each.path.absolute()), "captions": each.captions, "split": split}
        for split, count in IMAGES.items()
        for each in [each for each in examples if each.split == split][:count]
    )
    listing.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> int:
    data, folder = map(Path, sys.argv[1:3])
    model, listing = folder / "joined", folder / "part.jsonl"
    if not model.exists():
        with replacing_folder(model) as draft:
            join(draft)
    write_part(data, listing)
    command = ["train", str(listing), f"--model={model}", f"--out={folder / 'run'}", "--freeze-encoder"]
    options = [*(f"--set={each}" for each in SETTINGS), *sys.argv[3:]]
    return subprocess.run([sys.executable, "-m", "capcritic", *command, *options]).returncode


if __name__ == "__main__":
    sys.exit(main())
