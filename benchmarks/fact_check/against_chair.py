"""Compares the claims that `fact_check` flags in SmolVLM's long descriptions with those that `chair` flags.

Usage: python -m benchmarks.fact_check.against_chair COCO_MINI OUT [--photos N]

The descriptions and the models' outputs are kept in OUT, so the same command resumes.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.fact_check.stored_outputs import StoredModels
from capcritic.common.console import progress
from capcritic.common.files import write_json
from capcritic.common.photos import Photo
from capcritic.common.readers import read_references
from capcritic.embedder.image_budget import DEFAULT_IMAGE_TOKENS, configure_images
from capcritic.embedder.images.files import open_image
from capcritic.embedder.pretrained import loading_model
from capcritic.reward_server.rewards.chair.labels import InstanceLabels
from capcritic.reward_server.rewards.chair.objects import ObjectNames
from capcritic.reward_server.rewards.fact_check.reward import FactCheck

CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Describe this photo in detail."
MAX_NEW_TOKENS = 120
PHOTOS_PER_BATCH = 16
SPLITS = ("val2017", "train2017")


@dataclass(frozen=True)
class LabelledPhoto:
    """A photo, and the classes of objects that people labelled in it or named in its captions."""

    path: Path
    classes: frozenset[str]


@dataclass(frozen=True)
class Verdicts:
    """What both rewards say of one claim that names an object."""

    photo: str
    text: str
    support: float
    is_flagged_by_fact_check: bool
    is_flagged_by_chair: bool


def load_photos(coco: Path, names: ObjectNames) -> list[LabelledPhoto]:
    photos = []
    for split in SPLITS:
        instances = InstanceLabels([coco / "annotations" / f"instances_{split}.json"])
        for row in read_references(coco / "annotations" / f"captions_{split}.json"):
            named = {mention.object_class for text in row.captions for mention in names.find_mentions(text)}
            labelled = names.classes_of_labels(instances.labels_of(str(row.label)))
            photos.append(LabelledPhoto(coco / split / str(row.image), labelled | named))
    return photos


@torch.inference_mode()
def describe_photos(photos: list[LabelledPhoto], path: Path) -> dict[str, str]:
    """Returns a sampled description of each photo by its file's name. Those that `path` has already are kept."""
    descriptions: dict[str, str] = json.loads(path.read_text()) if path.exists() else {}
    remaining = [photo.path for photo in photos if photo.path.name not in descriptions]
    if not remaining:
        return descriptions

    with loading_model(CAPTIONER, "a captioner"):
        processor: Any = transformers.AutoProcessor.from_pretrained(CAPTIONER)
        model: Any = transformers.AutoModelForImageTextToText.from_pretrained(CAPTIONER, dtype=torch.bfloat16)
    configure_images(processor, model.config, DEFAULT_IMAGE_TOKENS, {})
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)

    for start in range(0, len(remaining), PHOTOS_PER_BATCH):
        batch = remaining[start : start + PHOTOS_PER_BATCH]
        inputs = processor(
            text=[prompt] * len(batch), images=[[open_image(file)] for file in batch], return_tensors="pt"
        )
        torch.manual_seed(start)
        # RL trains on samples, which also invent more than greedy captions do.
        tokens = model.generate(
            **inputs.to(torch.bfloat16), max_new_tokens=MAX_NEW_TOKENS, do_sample=True, temperature=0.7
        )
        texts = processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for file, text in zip(batch, texts, strict=True):
            whole_sentences = text[: text.rfind(".") + 1]
            descriptions[file.name] = (whole_sentences or text).strip()
        write_json(path, descriptions)
    return descriptions


def judge_claims(photo: LabelledPhoto, description: str, names: ObjectNames, models: StoredModels) -> list[Verdicts]:
    """Returns the verdicts on the claims that name one of COCO's objects, since `chair` can judge no others."""
    (checked_claims,) = FactCheck().check_claims(models.batch([description], Photo.from_file(photo.path)))
    mentions = names.find_mentions(description)

    verdicts = []
    for checked in checked_claims:
        start, end = checked.claim.span
        classes = {mention.object_class for mention in mentions if start <= mention.start < end}
        if classes:
            verdicts.append(
                Verdicts(
                    photo=photo.path.name,
                    text=checked.claim.text,
                    support=checked.evidence.support,
                    is_flagged_by_fact_check=checked.is_false,
                    is_flagged_by_chair=not classes <= photo.classes,
                )
            )
    return verdicts


def print_agreement(verdicts: list[Verdicts]) -> None:
    by_chair = np.array([claim.is_flagged_by_chair for claim in verdicts])
    by_fact_check = np.array([claim.is_flagged_by_fact_check for claim in verdicts])
    support = np.array([claim.support for claim in verdicts])

    agreement = np.mean(by_chair == by_fact_check)
    by_chance = by_chair.mean() * by_fact_check.mean() + (~by_chair).mean() * (~by_fact_check).mean()
    area_under_curve = np.mean(support[by_chair][:, None] < support[~by_chair])
    print(
        f"{len(verdicts)} claims name an object. chair flags {by_chair.sum()}, fact_check {by_fact_check.sum()}, ",
        end="",
    )
    print(f"and both {(by_chair & by_fact_check).sum()}.")
    print(f"Agreement {agreement:.1%}, Cohen's kappa {(agreement - by_chance) / (1 - by_chance):.2f}, ", end="")
    print(f"AUC of the judge's support {area_under_curve:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--photos", type=int, help="Use only this many photos.")
    arguments = parser.parse_args()

    names = ObjectNames(arguments.coco / "chair-synonyms.txt")
    photos = load_photos(arguments.coco, names)[: arguments.photos]
    descriptions = describe_photos(photos, arguments.out / "descriptions.json")
    models = StoredModels(arguments.out / "outputs-on-coco")

    verdicts = []
    with progress("Photos", len(photos)) as advance:
        for photo in photos:
            verdicts += judge_claims(photo, descriptions[photo.path.name], names, models)
            advance(1, "")
    write_json(arguments.out / "verdicts.json", [vars(claim) for claim in verdicts])
    print(f"{len(photos)} descriptions by {CAPTIONER}")
    print_agreement(verdicts)


if __name__ == "__main__":
    main()
