"""Self-critical sequence training (SCST) in a training loop of your own, with rewards from capcritic's `Scorer`.

Usage: python examples/scst_by_hand.py PHOTOS OUT [--model ID] [--steps N].
PHOTOS is a folder with a captions.csv, whose columns are `image` and `caption`.
"""

import argparse
import csv
import random
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

import capcritic

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Write a short caption for this photo."
SAMPLES = 4
MAX_TOKENS = 40


def load_policy(model: str, end_id: int) -> PeftModel:
    """Loads the model with a new LoRA adapter on its language model, and with dropout off."""
    base = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    # The gradient is right only for captions that are drawn from the plain softmax, so the model's defaults must go.
    base.generation_config = GenerationConfig(max_new_tokens=MAX_TOKENS, eos_token_id=end_id, pad_token_id=end_id)
    policy = get_peft_model(base, LoraConfig(r=16, target_modules=r".*(text|language)_model\..*_proj"))
    return policy.eval().to("cuda" if torch.cuda.is_available() else "cpu")


def caption_log_probs(
    policy: PeftModel, inputs: Mapping[str, torch.Tensor], sequences: torch.Tensor, banned_ids: list[int], end_id: int
) -> torch.Tensor:
    """Returns the log-probability of each sampled caption, with its gradient. `sequences` begin with the prompt."""
    prompt_length = inputs["input_ids"].shape[1]
    tokens = sequences[:, prompt_length:]
    pixels = inputs["pixel_values"].repeat_interleave(len(sequences), dim=0)
    logits = policy(input_ids=sequences, pixel_values=pixels).logits[:, prompt_length - 1 : -1]

    # The tokens that were banned in sampling are banned here too, so that both use the same distribution.
    log_probs = logits.index_fill(2, tokens.new_tensor(banned_ids), -1e9).log_softmax(2)
    token_log_probs = log_probs.gather(2, tokens[:, :, None])[:, :, 0]

    # A caption includes its first end token. All that follows is padding.
    is_end = (tokens == end_id).long()
    earlier_ends = is_end.cumsum(1) - is_end
    mask = earlier_ends == 0
    return (token_log_probs * mask).sum(1)


def train(photos: Path, out: Path, model: str, steps: int) -> None:
    """Trains an adapter on one photo a step, and saves it to `out`."""
    torch.manual_seed(0)
    scorer = capcritic.Scorer(photos / "captions.csv", "cider")
    with (photos / "captions.csv").open(newline="", encoding="utf-8-sig") as file:
        photo_names = sorted({row["image"] for row in csv.DictReader(file)})

    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor.do_image_splitting = False  # This gives one tile, where SmolVLM would take up to 17.
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    end_id = processor.tokenizer.eos_token_id
    # A caption must have no other special token, such as an image token.
    banned_ids = [token_id for token_id in processor.tokenizer.all_special_ids if token_id != end_id]

    policy = load_policy(model, end_id)
    adapter_weights = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(adapter_weights, lr=5e-5)

    training_order = random.Random(0).choices(photo_names, k=steps)
    for step, name in enumerate(training_order, start=1):
        photo = ImageOps.exif_transpose(Image.open(photos / name)).convert("RGB")
        inputs = processor(text=[prompt], images=[[photo]], return_tensors="pt").to(policy.device)
        prompt_length = inputs["input_ids"].shape[1]

        # Sample several captions, and decode one greedily as their baseline.
        sequences = policy.generate(
            **inputs, suppress_tokens=banned_ids, do_sample=True, top_k=0, num_return_sequences=SAMPLES
        )
        sampled_tokens = sequences[:, prompt_length:]
        greedy_tokens = policy.generate(**inputs, suppress_tokens=banned_ids)[0, prompt_length:]
        greedy_caption = processor.decode(greedy_tokens, skip_special_tokens=True)

        # A sample's advantage is its reward minus the greedy caption's.
        scores = scorer.details(
            processor.batch_decode(sampled_tokens, skip_special_tokens=True),
            image_ids=[name] * SAMPLES,
            ended=(sampled_tokens == end_id).any(1),
            baseline_captions=[greedy_caption] * SAMPLES,
            baseline_ended=[end_id in greedy_tokens] * SAMPLES,
        )

        log_probs = caption_log_probs(policy, inputs, sequences, banned_ids, end_id)
        loss = -(log_probs.new_tensor(scores.advantages) * log_probs).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: reward {fmean(scores.rewards):.3f}, greedy caption {greedy_caption.strip()!r}")
    policy.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=800)
    arguments = parser.parse_args()
    train(arguments.photos, arguments.out, model=arguments.model, steps=arguments.steps)
