"""Fine-tunes a vision-language chat model with TRL's GRPOTrainer, using capcritic's CIDEr-D as the reward.

Usage: python examples/grpo_with_trl.py PHOTOS OUT [--model ID] [--steps N]. It needs `pip install trl peft`.
PHOTOS is a folder of photos with a captions.csv, whose columns are `image` and `caption`.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoProcessor
from trl import GRPOConfig, GRPOTrainer

from capcritic.adapters import TrlReward

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Write a short caption for this photo."
PHOTOS_PER_STEP = 8
SAMPLES_PER_PHOTO = 4
MAX_CAPTION_TOKENS = 40


def load_dataset(photos: Path) -> Dataset:
    """Returns one row for each photo. The reward looks up a row's reference captions by its `image_id` column."""
    with (photos / "captions.csv").open(newline="", encoding="utf-8-sig") as file:
        file_names = sorted({row["image"] for row in csv.DictReader(file)})

    prompt = [{"role": "user", "content": PROMPT}]
    rows = [{"prompt": prompt, "image": str(photos / name), "image_id": name} for name in file_names]
    return Dataset.from_list(rows).cast_column("image", Image())


def build_trainer(photos: Path, out: Path, model: str, **settings: Any) -> GRPOTrainer:
    """Returns a trainer for a LoRA adapter on the model's language layers. `settings` are those of `GRPOConfig`."""
    dataset = load_dataset(photos)

    processor = AutoProcessor.from_pretrained(model, padding_side="left")
    # SmolVLM would otherwise split each photo into as many as 17 tiles, and encode every one of them.
    processor.image_processor.do_image_splitting = False

    has_gpu = torch.cuda.is_available()
    defaults: dict[str, Any] = {
        "per_device_train_batch_size": SAMPLES_PER_PHOTO,
        "gradient_accumulation_steps": PHOTOS_PER_STEP,
        "num_generations": SAMPLES_PER_PHOTO,
        "max_completion_length": MAX_CAPTION_TOKENS,
        "learning_rate": 5e-5,
        "gradient_checkpointing": False,
        "use_cpu": not has_gpu,
        "bf16": has_gpu,
        "logging_steps": 1,
        "report_to": [],
    }
    config = GRPOConfig(output_dir=str(out), **defaults | settings)
    return GRPOTrainer(
        model,
        reward_funcs=TrlReward(photos / "captions.csv", rewards="cider"),
        args=config,
        train_dataset=dataset,
        processing_class=processor,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*(text|language)_model\..*_proj"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos with a captions.csv")
    parser.add_argument("out", type=Path, help="the folder that the adapter is saved to")
    parser.add_argument("--model", default=MODEL, help="the model's name on the Hugging Face Hub, or its folder")
    parser.add_argument("--steps", type=int, default=100, help="the number of optimizer steps")
    options = parser.parse_args()

    trainer = build_trainer(options.photos, options.out, model=options.model, max_steps=options.steps)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
