"""Self-critical sequence training in a loop of one's own, on capcritic's `Scorer`.

Usage: python examples/scst_by_hand.py PHOTOS OUT [--model ID] [--steps N].
PHOTOS is a folder with a captions.csv, whose columns are `image` and `caption`.
"""

import argparse
import csv
import random
from pathlib import Path
from statistics import fmean

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

import capcritic

MODEL, PROMPT = "HuggingFaceTB/SmolVLM-256M-Instruct", "Write a short caption for this photo."
SAMPLES, MAX_TOKENS = 4, 40


def train(photos: Path, out: Path, model: str, steps: int) -> None:
    torch.manual_seed(0)
    scorer = capcritic.Scorer(photos / "captions.csv", "cider")
    with (photos / "captions.csv").open(newline="", encoding="utf-8-sig") as file:
        names = sorted({row["image"] for row in csv.DictReader(file)})

    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor.do_image_splitting = False  # One tile, where SmolVLM would take up to 17.
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    base = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    end = processor.tokenizer.eos_token_id
    # The gradient is right only for captions that are drawn from the model's plain softmax, with no top-k.
    base.generation_config = GenerationConfig(max_new_tokens=MAX_TOKENS, eos_token_id=end, pad_token_id=end)
    policy = get_peft_model(base, LoraConfig(r=16, target_modules=r".*(text|language)_model\..*_proj")).eval()
    policy.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam([weight for weight in policy.parameters() if weight.requires_grad], lr=5e-5)

    for step, name in enumerate(random.Random(0).choices(names, k=steps), start=1):
        photo = ImageOps.exif_transpose(Image.open(photos / name)).convert("RGB")
        prompt = processor.apply_chat_template(question, add_generation_prompt=True)
        inputs = processor(text=[prompt], images=[[photo]], return_tensors="pt").to(policy.device)
        start, pixels = inputs["input_ids"].shape[1], inputs["pixel_values"]
        banned = [each for each in processor.tokenizer.all_special_ids if each != end]  # An image token, for one.
        options = {**inputs, "suppress_tokens": banned}
        drawn = policy.generate(**options, do_sample=True, top_k=0, num_return_sequences=SAMPLES)
        greedy_tokens = policy.generate(**options)[0, start:]
        greedy = processor.decode(greedy_tokens, skip_special_tokens=True)

        tokens = drawn[:, start:]
        is_end = tokens == end
        scores = scorer.details(
            processor.batch_decode(tokens, skip_special_tokens=True),
            image_ids=[name] * SAMPLES,
            ended=is_end.any(1),
            baseline_captions=[greedy] * SAMPLES,
            baseline_ended=[end in greedy_tokens] * SAMPLES,
        )

        logits = policy(input_ids=drawn, pixel_values=pixels.repeat_interleave(SAMPLES, 0)).logits[:, start - 1 : -1]
        log_probs = logits.index_fill(2, tokens.new_tensor(banned), -1e9).log_softmax(2)
        is_own = is_end.cumsum(1) - is_end.long() == 0  # Up to its first end token.
        by_caption = (log_probs.gather(2, tokens[:, :, None])[:, :, 0] * is_own).sum(1)
        optimizer.zero_grad()
        (-(by_caption.new_tensor(scores.advantages) * by_caption).mean()).backward()
        optimizer.step()
        print(f"step {step}: reward {fmean(scores.rewards):.3f}, greedy caption {greedy.strip()!r}")
    policy.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=800)
    train(**vars(parser.parse_args()))
