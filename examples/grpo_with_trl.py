"""Fine-tune a chat model with TRL's GRPOTrainer, on capcritic's rewards.

Usage: python examples/grpo_with_trl.py PHOTOS OUT [--model ID] [--steps N]. Needs `pip install trl peft`.
PHOTOS is a folder with a captions.csv, whose columns are `image` and `caption`.
"""

import argparse
import csv
from pathlib import Path

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoProcessor
from trl import GRPOConfig, GRPOTrainer

from capcritic.adapters import TrlReward

MODEL, PROMPT = "HuggingFaceTB/SmolVLM-256M-Instruct", "Write a short caption for this photo."
PHOTOS_IN_A_STEP, SAMPLES = 8, 4


def trainer_for(
    photos: Path, out: Path, model: str, steps: int, photos_in_a_step: int = PHOTOS_IN_A_STEP
) -> GRPOTrainer:
    with (photos / "captions.csv").open(newline="", encoding="utf-8-sig") as file:
        names = sorted({row["image"] for row in csv.DictReader(file)})
    prompt = [{"role": "user", "content": PROMPT}]
    rows = [{"prompt": prompt, "image": str(photos / name), "image_id": name} for name in names]
    processor = AutoProcessor.from_pretrained(model, padding_side="left")
    processor.image_processor.do_image_splitting = False  # One tile, where SmolVLM would take up to 17.
    has_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        str(out),
        max_steps=steps,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=photos_in_a_step,
        num_generations=SAMPLES,
        max_completion_length=40,
        learning_rate=5e-5,
        gradient_checkpointing=False,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        logging_steps=1,
        report_to=[],
    )
    return GRPOTrainer(
        model,
        reward_funcs=TrlReward(photos / "captions.csv", rewards="cider"),
        args=config,
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
        processing_class=processor,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*(text|language)_model\..*_proj"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=100)
    trainer = trainer_for(**vars(parser.parse_args()))
    trainer.train()
    trainer.save_model()
