"""Reads the recipes that earlier releases stored in `run.json` and `model.json`.

A stored recipe holds every setting that its release had. A setting that was added later takes the value that matches
what that release did, so that an old run resumes as it began.

Two marks tell an old run from a current one:

- A recipe with no `hinge.own_pooling` key comes from a release that gave `chrf` and `hinge` no KL penalty.
- A `run.json` with a `reading_version` of 1 comes from a release in which `--reward` always added to `cider`.
"""

from capcritic.common.settings import Layer
from capcritic.reward_server.rewards.registry import BUILT_IN, canonical_name
from capcritic.services.recipes.schema import merge_layers, without_settings

_OLD_HINGE_DEFAULTS = {"margin": 0.2, "unpaired": "mean", "bank": 128}
_REWARDS_THAT_HAD_NO_KL_PENALTY = frozenset(["chrf", "hinge"])


def upgrade_stored_recipe(stored: Layer, resumed: bool) -> Layer:
    """Returns a stored recipe with the settings that its release lacked.

    `resumed` is true if the run itself continues, and false if a new run starts from its model with `--from`.
    """
    stored = _drop_unused_hinge_defaults(stored)

    # Any run that goes on from a model keeps that model's splits, or it would validate on photos that it trained on.
    old_splits = {"data": {"separate_copies": False}}
    if not resumed:
        return merge_layers(old_splits, stored)

    old_rl = {"rl": {"best_by": "cider", "kl_weight": 0.0, "temperature": 1.0, "credit": "caption"}}
    recipe = merge_layers(old_splits, old_rl, _old_pooling(stored), stored)
    if _began_without_kl_penalty(stored):
        recipe = merge_layers(recipe, {"rl": {"kl_weight": 0.0}})
    return recipe


def added_rewards_follow_data(reading_version: int) -> bool:
    """Returns whether `--reward` added to a default reward that depends on the data, when a run of this age began."""
    return reading_version >= 2


def _drop_unused_hinge_defaults(stored: Layer) -> Layer:
    """Removes the hinge settings that were only their release's defaults, if the run did not train on that reward."""
    reward_names = [canonical_name(name) for name in stored["rl"].get("rewards", ())]
    has_old_defaults = stored.get("hinge", {}).items() >= _OLD_HINGE_DEFAULTS.items()
    if "hinge" in reward_names or not has_old_defaults:
        return stored
    return without_settings(stored, [f"hinge.{key}" for key in _OLD_HINGE_DEFAULTS])


def _old_pooling(stored: Layer) -> Layer:
    """Returns the settings that keep mean pooling, which old releases used for every sentence encoder."""
    layer = {}
    for name, reward in BUILT_IN.items():
        if "own_pooling" not in reward.Settings.model_fields:
            continue
        # The default encoder's own pooling is the mean, so it needs no change.
        default_encoder = reward.settings.encoder
        if stored.get(name, {}).get("encoder", default_encoder) != default_encoder:
            layer[name] = {"own_pooling": False}
    return layer


def _began_without_kl_penalty(stored: Layer) -> bool:
    """Returns whether the run left `rl.kl_weight` to a release that chose 0 where this release would not."""
    rl = stored["rl"]
    if "own_pooling" in stored.get("hinge", {}):
        return False
    if rl.get("kl_weight") is not None or rl.get("xe_weight"):
        return False

    trained_rewards = {canonical_name(name) for name, weight in rl.get("rewards", {}).items() if weight}
    return "cider" not in trained_rewards and bool(trained_rewards & _REWARDS_THAT_HAD_NO_KL_PENALTY)
