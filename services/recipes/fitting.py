"""Settings that are chosen from the training captions. docs/recipes.md has the rules."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from capcritic.common.console import say
from capcritic.common.tokenizer import tokenize
from capcritic.embedder.images.backbone import EncoderSettings
from capcritic.embedder.precision import has_int8
from capcritic.learner.policies.captioner import Captioner
from capcritic.learner.saved_model import SavedModel
from capcritic.learner.settings import MAX_LENGTH, ModelSettings
from capcritic.learner.training.length_probe import room_for_its_captions
from capcritic.services.recipes import Recipe, with_values
from capcritic.services.train.data import TrainingData

TOKENIZER = "model.tokenizer"
_FOR_ANY_MODEL = frozenset(
    {TOKENIZER, "decoding.max_length", "decoding.min_length", "xe.patience", "rl.patience", "rl.micro_batches"}
)
_FOR_AN_ADAPTER = _FOR_ANY_MODEL | {"rl.steps", "xe.validate_every", "rl.validate_every"}
_FOR_A_NEW_MODEL = _FOR_ANY_MODEL | {
    *("model.dropout", "model.min_word_count", "decoding.no_repeat", "decoding.never_last", "decoding.unseen_cost"),
    *("xe.batch_size", "xe.epochs", "xe.lr", "xe.validate_every", "rl.batch_size", "rl.steps", "rl.validate_every"),
    "encoder.precision",
}

# From this many captions on, a recipe's own batch and epochs serve, and its model needs no help to write sentences.
_ENOUGH_CAPTIONS = 12_800
_SMALLEST_XE_BATCH, _FEWEST_STEPS, _XE_VALIDATIONS = 16, 200, 8
_IMAGES_FOR_A_FULL_BATCH, _RL_EPOCHS, _RL_VALIDATIONS = 1000, 27, 10
_FEW_CAPTIONS, _DROPOUT_FOR_FEW, _UNSEEN_COST = 800, 0.5, 1.5
_PATIENCE = 4
_MOST_CUT_OFF, _LEAST_COVERED, _MOST_THAT_REPEAT = 0.05, 0.9, 0.15
_USUAL_WORDS, _TIMES_TO_TELL, _SELDOM = 1000, 2, 0.1
_CAPTIONS_SAMPLED = 50_000
_PHOTOS_FOR_INT8 = 4000  # For fewer, it saves too little to be worth a change in the features.

_RL_OF_AN_ADAPTER = (3, 50)  # Its passes over the photos, and its fewest steps.
_PHOTOS_FOR_A_VALIDATION = 50

Words = Sequence[Sequence[str]]


def fittable_for(model: ModelSettings) -> frozenset[str]:
    return _FOR_AN_ADAPTER if model.lora_rank else _FOR_ANY_MODEL if model.pretrained else _FOR_A_NEW_MODEL


def fitted(
    recipe: Recipe,
    left_open: Collection[str],
    data: TrainingData,
    model: Captioner | None,
    learners: int,
    device: torch.device,
) -> Recipe:
    """`model` is the one that the run starts from, if it exists already."""
    captions = [caption for photo in data.photos["train"] for caption in photo.example.captions]
    sample = captions[:: math.ceil(len(captions) / _CAPTIONS_SAMPLED)]
    words = [tokenize(caption, recipe.model.tokenizer) for caption in sample]
    chosen: dict[str, Any] = {}

    def choose(values: dict[str, Any]) -> Recipe:
        chosen.update({key: value for key, value in values.items() if key in left_open})
        return with_values(recipe, chosen)

    lengths = [len(model.vocabulary.encode(each)) for each in sample] if model else [len(each) + 1 for each in words]
    longer = _room_for(lengths, recipe.decoding.max_length, model.longest_caption if model else MAX_LENGTH)
    recipe = choose(longer if "decoding.max_length" in left_open else {})
    recipe = choose(_guards(words) if longer or len(captions) < _ENOUGH_CAPTIONS else {})
    recipe = choose({"decoding.unseen_cost": _UNSEEN_COST} if len(captions) <= _FEW_CAPTIONS and not model else {})
    recipe = choose({"model.min_word_count": _word_count(words, recipe.model.min_word_count)})
    recipe = choose({"model.dropout": _dropout(len(captions), recipe.model.dropout)})
    recipe = choose(_batches(recipe, len(captions), len(data.photos["train"]), learners))
    recipe = choose(_lengths_of_stages(recipe, len(captions), len(data.photos["train"]) + len(data.uncaptioned)))
    recipe = choose(_validations(recipe, len(captions), len(data.photos["val"])))
    recipe = choose({"encoder.precision": "int8"} if has_int8(device) and _suits_int8(recipe, data) else {})
    if chosen:
        brief = {key: f"[{len(each)} words]" if isinstance(each, list) else each for key, each in chosen.items()}
        shown = ", ".join(f"{key}={value}" for key, value in sorted(brief.items()))
        say(f"Chosen for {len(captions):,} training captions: {shown}. --set changes any of these.")
    return recipe


def with_room_for_the_model(
    recipe: Recipe, left_open: Collection[str], model: SavedModel, data: TrainingData, learners: int
) -> Recipe:
    """Fits the length limit to a pretrained model that goes straight to RL, whose prompt decides how much it writes."""
    say("Sampling some captions, to fit the length limit to them.")
    examples = [photo.example for photo in data.photos["train"]]
    usual = recipe.decoding.max_length
    limit = room_for_its_captions(model, examples, usual, recipe.rl.temperature, recipe.seed)
    if limit == usual:
        return recipe
    chosen = {"decoding.max_length": limit}
    if "rl.micro_batches" in left_open:
        # A step's memory grows with its tokens, so the batch is split as many times as its captions are longer.
        chosen["rl.micro_batches"] = min(math.ceil(limit / usual), recipe.rl.batch_size // learners)
    shown = ", ".join(f"{key}={value}" for key, value in chosen.items())
    say(f"The model writes more than {usual} tokens, so {shown}. --set changes these.")
    return with_values(recipe, chosen)


def _suits_int8(recipe: Recipe, data: TrainingData) -> bool:
    """Only the default backbone is known to lose nothing by it."""
    is_known = recipe.encoder.model == EncoderSettings().model and not recipe.xe.finetune_encoder
    is_used = "image" in recipe.model.sources and "image" not in data.precomputed
    return is_known and is_used and len(data.photos["train"]) >= _PHOTOS_FOR_INT8


def _room_for(lengths: Sequence[int], usual: int, most: float) -> dict[str, int]:
    """Search favours short captions, and CIDEr gives one that is far too short nothing."""
    shortest, typical, longest = np.quantile(lengths, [0.1, 1 - _MOST_CUT_OFF, 0.99], method="higher").tolist()
    if typical <= usual:
        return {}
    longest = int(min(longest, most, MAX_LENGTH))
    return {"decoding.max_length": longest, "decoding.min_length": min(shortest, longest) - 1}


def _guards(words: Words) -> dict[str, Any]:
    """With little to learn from, a model loops and stops halfway. It is kept from what people seldom do."""

    def repeats(caption: Sequence[str], size: int) -> bool:
        runs = [tuple(caption[at : at + size]) for at in range(len(caption) - size + 1)]
        return len(set(runs)) < len(runs)

    sizes = (size for size in range(2, 9) if np.mean([repeats(each, size) for each in words]) <= _MOST_THAT_REPEAT)
    counts, last = Counter(word for each in words for word in each), Counter(each[-1] for each in words)
    usual = [(word, count) for word, count in counts.most_common(_USUAL_WORDS) if count >= _TIMES_TO_TELL]
    never_last = sorted(word for word, count in usual if last[word] < _SELDOM * count)
    return {"decoding.no_repeat": next(sizes, 0), "decoding.never_last": never_last}


def _word_count(words: Words, usual: int) -> int:
    """Words that were seen once are only noise, unless they are most of the text."""
    counts = np.array([*Counter(word for caption in words for word in caption).values()])
    covered = {least: counts[counts >= least].sum() / counts.sum() for least in range(usual, 1, -1)}
    enough = (least for least, share in covered.items() if share >= _LEAST_COVERED)
    return next(enough, 2 if covered.get(2, 0) > 0.5 else 1)


def _dropout(captions: int, usual: float) -> float:
    shortfall = np.clip(math.log(_ENOUGH_CAPTIONS / captions) / math.log(_ENOUGH_CAPTIONS / _FEW_CAPTIONS), 0, 1)
    return round(usual + float(shortfall) * (_DROPOUT_FOR_FEW - usual), 2)


def _batches(recipe: Recipe, captions: int, images: int, learners: int) -> dict[str, float]:
    xe, rl = recipe.xe, recipe.rl
    halvings = max(math.ceil(math.log2(_ENOUGH_CAPTIONS / captions)), 0)
    for_xe = min(max(xe.batch_size >> halvings, _SMALLEST_XE_BATCH), xe.batch_size)
    for_rl = rl.batch_size if images >= _IMAGES_FOR_A_FULL_BATCH else rl.batch_size // 2
    return {
        "xe.batch_size": max(for_xe, learners * xe.micro_batches),
        "xe.lr": round(xe.lr * (for_xe / xe.batch_size) ** (1 / 3), 5) if for_xe < xe.batch_size else xe.lr,
        "rl.batch_size": max(for_rl, learners * rl.micro_batches),
    }


def _lengths_of_stages(recipe: Recipe, captions: int, images: int) -> dict[str, int]:
    passes, fewest = _RL_OF_AN_ADAPTER if recipe.model.lora_rank else (_RL_EPOCHS, _FEWEST_STEPS)
    epochs = recipe.xe.epochs * max(_ENOUGH_CAPTIONS / captions, 1) ** 0.4
    steps = 10 * math.ceil(passes * images / recipe.rl.batch_size / 10)
    return {
        "xe.epochs": math.ceil(max(epochs, _FEWEST_STEPS / math.ceil(captions / recipe.xe.batch_size))),
        "rl.steps": min(max(steps, fewest), recipe.rl.steps),
    }


def _validations(recipe: Recipe, captions: int, validation_images: int) -> dict[str, int]:
    """Few, since on a small split, the best of many would be the luckiest."""
    xe_steps = recipe.xe.epochs * math.ceil(captions / recipe.xe.batch_size)
    # An adapter hardly overfits in its few passes, so its last step is a better guess than a small split's choice.
    most = max(validation_images // _PHOTOS_FOR_A_VALIDATION, 1) if recipe.model.lora_rank else _RL_VALIDATIONS
    return {
        "xe.validate_every": max(math.ceil(xe_steps / min(_XE_VALIDATIONS, most)), 1),
        "rl.validate_every": max(recipe.rl.steps // min(_RL_VALIDATIONS, most), 1),
        "xe.patience": _PATIENCE,
        "rl.patience": _PATIENCE,
    }
