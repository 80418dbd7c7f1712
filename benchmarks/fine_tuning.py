"""Joins a pretrained image encoder to a pretrained language model, and trains it briefly.

Usage: python -m benchmarks.fine_tuning DATA FOLDER [OPTIONS_OF_TRAIN]. It resumes if it is run again.
"""

import subprocess
import sys
from pathlib import Path

import torch
import transformers

from capcritic.common.files import replacing_folder

ENCODER, DECODER = "facebook/dinov2-small", "distilbert/distilgpt2"
SIDE = 98  # 49 patches. On a CPU, attending to 256 would be most of the cost.
SETTINGS = """
    decoding.beam=1 decoding.max_length=22 xe.epochs=0.25 xe.batch_size=16 xe.lr=2e-4
    rl.steps=400 rl.lr=1e-5 rl.temperature=0.5 rl.validate_every=100
""".split()


def join(folder: Path) -> None:
    torch.manual_seed(0)  # Of the cross-attention layers, which are new.
    encoder = transformers.AutoModel.from_pretrained(ENCODER)
    decoder = transformers.AutoModelForCausalLM.from_pretrained(DECODER, add_cross_attention=True)
    transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(DECODER).save_pretrained(folder)
    size, crop = {"shortest_edge": SIDE}, {"height": SIDE, "width": SIDE}
    transformers.AutoImageProcessor.from_pretrained(ENCODER, size=size, crop_size=crop).save_pretrained(folder)


def main() -> int:
    data, folder = map(Path, sys.argv[1:3])
    model = folder / "joined"
    if not model.exists():
        with replacing_folder(model) as draft:
            join(draft)
    command = ["train", str(data), f"--model={model}", f"--out={folder / 'run'}", "--freeze-encoder"]
    options = [*(f"--set={each}" for each in SETTINGS), *sys.argv[3:]]
    return subprocess.run([sys.executable, "-m", "capcritic", *command, *options]).returncode


if __name__ == "__main__":
    sys.exit(main())
