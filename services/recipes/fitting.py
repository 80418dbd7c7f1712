"""The rules that fit batch sizes, stage lengths and decoding to the amount of training data.

docs/recipes.md gives the same rules in words.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from capcritic.embedder.images.backbone import ENCODERS_TRIED_IN_INT8
from capcritic.learner.settings import MAX_LENGTH, ModelSettings
from capcritic.services.recipes.facts import ModelFacts, TrainingFacts
from capcritic.services.recipes.layers import Layers
from capcritic.services.recipes.schema import Recipe

TOKENIZER = "model.tokenizer"
LENGTH_LIMIT = "decoding.max_length"

_FITTED_FOR_ANY_MODEL = frozenset(
    {TOKENIZER, LENGTH_LIMIT, "decoding.min_length", "xe.patience", "rl.patience", "rl.micro_batches"}
)
_FITTED_FOR_LORA = _FITTED_FOR_ANY_MODEL | {"rl.steps", "xe.validate_every", "rl.validate_every"}
_FITTED_FROM_SCRATCH = _FITTED_FOR_LORA | {
    "encoder.precision",
    "model.dropout",
    "model.min_word_count",
    "decoding.no_repeat",
    "decoding.never_last",
    "decoding.unseen_cost",
    "xe.batch_size",
    "xe.epochs",
    "xe.lr",
    "rl.batch_size",
}

# From this many captions on, the default batch size and epochs serve.
_ENOUGH_CAPTIONS = 12_800
_FEW_CAPTIONS = 800
_DROPOUT_FOR_FEW_CAPTIONS = 0.5
_UNSEEN_COST = 1.5
# A model stores its training captions' trigrams for that cost, and more captions would have too many.
_MAX_CAPTIONS_FOR_UNSEEN_COST = 100_000

_MIN_XE_BATCH_SIZE = 16
_PHOTOS_FOR_FULL_RL_BATCH = 1000
_MIN_STEPS = 200
_MIN_LORA_RL_STEPS = 50
_RL_EPOCHS = 8
_LORA_RL_EPOCHS = 3

_XE_VALIDATIONS = 8
_RL_VALIDATIONS = 10
_PHOTOS_PER_LORA_VALIDATION = 50
_PATIENCE = 4

_MAX_TRUNCATED_FRACTION = 0.05
_MIN_VOCABULARY_COVERAGE = 0.9
_MAX_REPEATING_FRACTION = 0.15
_NO_REPEAT_SIZES = range(2, 9)
_COMMON_WORD_COUNT = 1000
_MIN_OCCURRENCES = 2  # One occurrence says nothing about whether a word can end a caption.
_RARE_ENDING_FRACTION = 0.1
_PHOTOS_FOR_INT8 = 4000  # For fewer photos, int8 saves too little time to be worth a change in the features.

TokenizedCaptions = Sequence[Sequence[str]]


def fittable_keys(model: ModelSettings) -> frozenset[str]:
    """Returns the keys of the settings that can be fitted to the data for this kind of model."""
    if model.lora_rank:
        return _FITTED_FOR_LORA
    if model.pretrained:
        return _FITTED_FOR_ANY_MODEL
    return _FITTED_FROM_SCRATCH


def format_settings(values: Mapping[str, Any]) -> str:
    """Returns settings as a note shows them, such as `rl.steps=200, xe.lr=0.001`."""
    parts = []
    for key, value in values.items():
        shown = f"[{len(value)} words]" if isinstance(value, list) else value
        parts.append(f"{key}={shown}")
    return ", ".join(parts)


def fit_to_training_split(
    layers: Layers, open_keys: Collection[str], model: ModelFacts, data: TrainingFacts
) -> list[str]:
    """Fits the settings in `open_keys` to the training split, and returns a note that lists what was chosen."""
    fitted: dict[str, Any] = {}

    def fit(values: Mapping[str, Any]) -> Recipe:
        """Adds the values of open settings to the data's layer, and returns the recipe that the next rule sees."""
        fitted.update(layers.fit({key: value for key, value in values.items() if key in open_keys}))
        return layers.build()

    recipe = layers.build()
    length_limits = _length_limits(data.token_counts, recipe.decoding.max_length, model.max_caption_tokens)
    if LENGTH_LIMIT in open_keys:
        recipe = fit(length_limits)
    recipe = fit(_decoding_constraints(data.words))
    # This cost needs the training captions' trigrams, which are counted only when a new model is built.
    max_captions = _FEW_CAPTIONS if length_limits else _MAX_CAPTIONS_FOR_UNSEEN_COST
    if data.caption_count <= max_captions and not model.earlier_recipe:
        recipe = fit({"decoding.unseen_cost": _UNSEEN_COST})

    recipe = fit({"model.min_word_count": _min_word_count(data.words, recipe.model.min_word_count)})
    recipe = fit({"model.dropout": _dropout(data.caption_count, recipe.model.dropout)})

    recipe = fit(_batch_sizes(recipe, data))
    recipe = fit(_stage_lengths(recipe, data))
    recipe = fit(_validation_schedule(recipe, data))
    if _suits_int8(recipe, data):
        fit({"encoder.precision": "int8"})

    if not fitted:
        return []
    shown = format_settings(dict(sorted(fitted.items())))
    return [f"Chosen for {data.caption_count:,} training captions: {shown}. --set changes any of these."]


def fit_to_sampled_length(
    layers: Layers, open_keys: Collection[str], model: ModelFacts, learner_count: int
) -> list[str]:
    """Raises the length limit to what a pretrained model's own captions need, and returns a note if it changes."""
    recipe = layers.build()
    current_limit = recipe.decoding.max_length
    limit = model.sampled_length_limit or current_limit
    if limit == current_limit:
        return []

    values = {LENGTH_LIMIT: limit}
    if "rl.micro_batches" in open_keys and not model.is_chat:  # A chat model splits its batches by itself.
        # A step's memory grows with its tokens, so the batch is split by the factor by which captions get longer.
        photos_per_learner = recipe.rl.batch_size // learner_count
        values["rl.micro_batches"] = min(math.ceil(limit / current_limit), photos_per_learner)

    fitted = layers.fit(values)
    return [f"The model writes more than {current_limit} tokens, so {format_settings(fitted)}. --set changes these."]


def _length_limits(token_counts: Sequence[int], current_limit: int, model_limit: float) -> dict[str, int]:
    """Returns wider length limits if the current one would truncate too many captions, and otherwise nothing.

    The minimum rises too, because beam search favours short captions, and CIDEr gives one that is far too short 0.
    """
    quantiles = [0.1, 1 - _MAX_TRUNCATED_FRACTION, 0.99]
    shortest, typical_longest, longest = np.quantile(token_counts, quantiles, method="higher").tolist()
    if typical_longest <= current_limit:
        return {}

    max_length = int(min(longest, model_limit, MAX_LENGTH))
    return {LENGTH_LIMIT: max_length, "decoding.min_length": min(shortest, max_length) - 1}


def _decoding_constraints(captions: TokenizedCaptions) -> dict[str, Any]:
    """Forbids what people seldom write, because a model that is trained from scratch loops and stops mid-sentence."""
    return {
        "decoding.no_repeat": _shortest_rarely_repeated_ngram(captions),
        "decoding.never_last": _words_that_rarely_end(captions),
    }


def _shortest_rarely_repeated_ngram(captions: TokenizedCaptions) -> int:
    """Returns the smallest n for which few captions repeat an n-gram, or 0 if there is none."""
    for size in _NO_REPEAT_SIZES:
        repeating_fraction = np.mean([_repeats_ngram(words, size) for words in captions])
        if repeating_fraction <= _MAX_REPEATING_FRACTION:
            return size
    return 0


def _repeats_ngram(words: Sequence[str], size: int) -> bool:
    ngrams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return len(set(ngrams)) < len(ngrams)


def _words_that_rarely_end(captions: TokenizedCaptions) -> list[str]:
    ending_counts = Counter(words[-1] for words in captions)
    rare_endings = []
    for word, count in _count_words(captions).most_common(_COMMON_WORD_COUNT):
        if count >= _MIN_OCCURRENCES and ending_counts[word] < _RARE_ENDING_FRACTION * count:
            rare_endings.append(word)
    return sorted(rare_endings)


def _count_words(captions: TokenizedCaptions) -> Counter[str]:
    counts: Counter[str] = Counter()
    for words in captions:
        counts.update(words)
    return counts


def _min_word_count(captions: TokenizedCaptions, default: int) -> int:
    """Returns the highest count threshold, up to `default`, at which the vocabulary covers enough of the text."""
    counts = np.array(list(_count_words(captions).values()))

    def coverage(threshold: int) -> float:
        return counts[counts >= threshold].sum() / counts.sum()

    for threshold in range(default, 1, -1):
        if coverage(threshold) >= _MIN_VOCABULARY_COVERAGE:
            return threshold

    # Words that occur once are only noise, unless they are most of the text.
    if default >= 2 and coverage(2) > 0.5:
        return 2
    return 1


def _dropout(caption_count: int, default: float) -> float:
    """Interpolates, on a log scale of the caption count, from the default to the dropout for few captions."""
    shortfall = math.log(_ENOUGH_CAPTIONS / caption_count) / math.log(_ENOUGH_CAPTIONS / _FEW_CAPTIONS)
    shortfall = float(np.clip(shortfall, 0, 1))
    return round(default + shortfall * (_DROPOUT_FOR_FEW_CAPTIONS - default), 2)


def _batch_sizes(recipe: Recipe, data: TrainingFacts) -> dict[str, float]:
    """Returns smaller batches for less data, and an XE learning rate to match."""
    halvings = max(math.ceil(math.log2(_ENOUGH_CAPTIONS / data.caption_count)), 0)
    xe_batch_size = max(recipe.xe.batch_size >> halvings, _MIN_XE_BATCH_SIZE)
    xe_batch_size = min(xe_batch_size, recipe.xe.batch_size)

    xe_lr = recipe.xe.lr
    if xe_batch_size < recipe.xe.batch_size:
        xe_lr = round(xe_lr * (xe_batch_size / recipe.xe.batch_size) ** (1 / 3), 5)

    rl_batch_size = recipe.rl.batch_size
    if data.photo_count < _PHOTOS_FOR_FULL_RL_BATCH:
        rl_batch_size //= 2

    # Every micro-batch of every learner needs at least one example.
    return {
        "xe.batch_size": max(xe_batch_size, data.learner_count * recipe.xe.micro_batches),
        "xe.lr": xe_lr,
        "rl.batch_size": max(rl_batch_size, data.learner_count * recipe.rl.micro_batches),
    }


def _stage_lengths(recipe: Recipe, data: TrainingFacts) -> dict[str, int]:
    """Returns more XE epochs for less data, and the RL steps for a fixed number of passes over the photos."""
    xe_epochs = recipe.xe.epochs * max(_ENOUGH_CAPTIONS / data.caption_count, 1) ** 0.4
    min_xe_epochs = _MIN_STEPS / _xe_steps_per_epoch(recipe, data)

    rl_epochs = _LORA_RL_EPOCHS if recipe.model.lora_rank else _RL_EPOCHS
    min_rl_steps = _MIN_LORA_RL_STEPS if recipe.model.lora_rank else _MIN_STEPS
    photo_count = data.photo_count + data.uncaptioned_photo_count
    rl_steps = 10 * math.ceil(rl_epochs * photo_count / recipe.rl.batch_size / 10)

    return {
        "xe.epochs": math.ceil(max(xe_epochs, min_xe_epochs)),
        "rl.steps": min(max(rl_steps, min_rl_steps), recipe.rl.steps),
    }


def _validation_schedule(recipe: Recipe, data: TrainingFacts) -> dict[str, int]:
    """Returns a schedule with few validations, because on a small split the best of many is only the luckiest."""
    max_validations = _RL_VALIDATIONS
    if recipe.model.lora_rank:
        # An adapter hardly overfits in its few passes, so its last step is a better guess than a small split's choice.
        max_validations = max(data.validation_photo_count // _PHOTOS_PER_LORA_VALIDATION, 1)

    xe_steps = recipe.xe.epochs * _xe_steps_per_epoch(recipe, data)
    return {
        "xe.validate_every": max(math.ceil(xe_steps / min(_XE_VALIDATIONS, max_validations)), 1),
        "rl.validate_every": max(recipe.rl.steps // min(_RL_VALIDATIONS, max_validations), 1),
        "xe.patience": _PATIENCE,
        "rl.patience": _PATIENCE,
    }


def _xe_steps_per_epoch(recipe: Recipe, data: TrainingFacts) -> int:
    return math.ceil(data.caption_count / recipe.xe.batch_size)


def _suits_int8(recipe: Recipe, data: TrainingFacts) -> bool:
    """Returns whether to extract features in int8."""
    is_tried_in_int8 = recipe.encoder.model in ENCODERS_TRIED_IN_INT8 and not recipe.xe.finetune_encoder
    runs_encoder = "image" in recipe.model.sources and not data.has_image_features
    return data.supports_int8 and is_tried_in_int8 and runs_encoder and data.photo_count >= _PHOTOS_FOR_INT8
