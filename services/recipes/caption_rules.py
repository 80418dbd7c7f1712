"""The rules that choose rewards, a prompt and a tokenizer to suit the kind of captions that the data has.

Each rule adds to the data's layer of settings, so the recipe and the flags override what it chooses.
"""

from capcritic.embedder.serving.models import MULTILINGUAL_ENCODER
from capcritic.reward_server.rewards.default import (
    DEFAULT_FOR_LONG_REFERENCES,
    DEFAULT_FOR_SHORT_REFERENCES,
    DEFAULT_WITHOUT_REFERENCES,
)
from capcritic.reward_server.rewards.registry import canonical_name
from capcritic.services.recipes.facts import CaptionFacts
from capcritic.services.recipes.fitting import TOKENIZER, format_settings
from capcritic.services.recipes.layers import REWARDS, Layers, is_built_in_with_references
from capcritic.services.recipes.model_layer import LONG_PROMPTS
from capcritic.services.recipes.schema import setting_keys

SETTINGS_THAT_MAY_NEED_CAPTIONS = (REWARDS, "rl.xe_weight", "rl.best_by", "xe.epochs")
"""The settings that `fit_to_photos_alone` chooses."""
# These need only the photo, and the cheaper one is first.
_REWARDS_FOR_REPORTS = ("image_match", DEFAULT_WITHOUT_REFERENCES)


def fit_chat_settings(layers: Layers, captions: CaptionFacts, is_from_earlier: bool) -> None:
    """Asks a pretrained model for captions as long as the references, and reports the critic only for English ones."""
    recipe = layers.build()
    if captions.are_long and recipe.model.prompt in LONG_PROMPTS and not is_from_earlier:
        layers.fit({"model.prompt": LONG_PROMPTS[recipe.model.prompt]})
    if DEFAULT_FOR_LONG_REFERENCES in recipe.report.rewards and not captions.is_english:
        layers.fit({"report.rewards": [name for name in recipe.report.rewards if name != DEFAULT_FOR_LONG_REFERENCES]})


def fit_to_photos_alone(layers: Layers, is_from_earlier: bool) -> None:
    """Turns off all that needs captions, and rewards a caption for matching its photo."""
    layers.fit({"rl.xe_weight": 0, "rl.best_by": "reward"})
    if not is_from_earlier:
        layers.fit({"xe.epochs": 0})

    if not layers.flags.added_rewards:
        layers.fit({REWARDS: {DEFAULT_WITHOUT_REFERENCES: 1.0}})
        return
    if not layers.flags.added_rewards_follow_data:
        return

    # The default for photos replaces the default rewards that need references, and `--reward` adds to that.
    added_names = layers.added_reward_names()
    rewards_before = layers.requested_rewards()
    rewards = {}
    for name, weight in rewards_before.items():
        if name in added_names or not is_built_in_with_references(name):
            rewards[name] = weight

    has_lost_a_default = len(rewards) < len(rewards_before)
    if has_lost_a_default and DEFAULT_WITHOUT_REFERENCES not in map(canonical_name, rewards):
        rewards = {DEFAULT_WITHOUT_REFERENCES: 1.0} | rewards
    layers.fit({REWARDS: rewards})


def report_an_untrained_reward(layers: Layers) -> None:
    """Gives the report of photos alone a reward that RL does not train on, as BLEU is where there are references."""
    recipe = layers.build()
    trained = {canonical_name(name) for name in recipe.rl.trained_rewards}
    untrained = [name for name in _REWARDS_FOR_REPORTS if name not in trained]
    others = [name for name in recipe.report.rewards if name not in _REWARDS_FOR_REPORTS]
    layers.fit({"report.rewards": [*others, *untrained[:1]]})


def fit_rewards_to_long_captions(layers: Layers) -> None:
    """Replaces CIDEr-D with the critic, if CIDEr-D is the only reward or is among the recipe's default rewards."""
    added_names = layers.added_reward_names()
    if added_names and not layers.flags.added_rewards_follow_data:
        return
    # A user who names either of the two possible defaults has chosen between them.
    if any(canonical_name(name) in (DEFAULT_FOR_SHORT_REFERENCES, DEFAULT_FOR_LONG_REFERENCES) for name in added_names):
        return

    rewards = layers.requested_rewards()
    default_rewards = {name: weight for name, weight in rewards.items() if name not in added_names}
    if default_rewards == {DEFAULT_FOR_SHORT_REFERENCES: 1.0} or REWARDS in setting_keys(layers.defaults):
        layers.fit(
            {
                REWARDS: {
                    DEFAULT_FOR_LONG_REFERENCES if name == DEFAULT_FOR_SHORT_REFERENCES else name: weight
                    for name, weight in rewards.items()
                }
            }
        )


def fit_to_other_language(layers: Layers) -> list[str]:
    """Replaces or turns off the models that read only English, and returns a note if that changes anything.

    With balanced rewards, an English encoder's noise would count for as much as CIDEr-D.
    """
    values: dict[str, object] = {}
    if "image_match.model" not in layers.fixed_keys:  # The judge is this model, and the default one reads English.
        values["report.judge"] = False
    if "hinge" in layers.build().rl.rewards:
        values["hinge.encoder"] = MULTILINGUAL_ENCODER

    fitted = layers.fit(values)
    if not fitted:
        return []
    return [f"The captions do not seem to be English, so {format_settings(fitted)}."]


def fit_tokenizer(layers: Layers, tokenizer: str) -> list[str]:
    """Changes to a tokenizer that can split the captions into words, and returns a note if it is another one."""
    current = layers.build().model.tokenizer
    if tokenizer == current:
        return []
    layers.fit({TOKENIZER: tokenizer})
    return [f"The {current} tokenizer cannot split these captions into words, so model.tokenizer is {tokenizer}."]
