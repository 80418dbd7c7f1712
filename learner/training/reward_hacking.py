"""Warns of reward hacking: a training reward that rises while validation CIDEr falls."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

# From one validation to the next, CIDEr on a thousand images varies by a few percent, and on fewer images by more.
_TYPICAL_IMAGE_COUNT = 1000
_TYPICAL_THRESHOLD = 0.05
# A relative drop of this size is reported however few the images are.
_MAX_THRESHOLD = 0.3


class _Validation(NamedTuple):
    step: int
    cider: float
    reward: float
    """The mean training reward since the validation before."""


def reward_hacking_warning(
    records: Sequence[Mapping[str, Any]], start_cider: float | None, image_count: int = _TYPICAL_IMAGE_COUNT
) -> str | None:
    """Returns a warning if the newest validation CIDEr is well below the best, although the reward has risen since.

    `records` are the lines of a stage's log, and `image_count` is the size of the validation split.
    """
    validations = _collect_validations(records, start_cider)
    if not validations:
        return None
    best = max(validations, key=lambda validation: validation.cider)
    last = validations[-1]

    noise_factor = max(_TYPICAL_IMAGE_COUNT / image_count, 1) ** 0.5
    threshold = min(_TYPICAL_THRESHOLD * noise_factor, _MAX_THRESHOLD)
    cider_has_fallen = last.cider < (1 - threshold) * best.cider
    reward_has_risen = round(last.reward, 3) > round(best.reward, 3)  # The rise must show in the message.
    if not (cider_has_fallen and reward_has_risen):
        return None

    trains_on_cider = any("reward_cider" in record for record in records)
    other_remedy = "rl.kl_weight" if trains_on_cider else "a share of cider"
    return (
        f"Since step {best.step:,}, the reward has risen from {best.reward:.3f} to {last.reward:.3f} while validation "
        f"CIDEr has fallen from {best.cider:.3f} to {last.cider:.3f}. The captioner may be exploiting the reward: read "
        f"its captions, and try a higher rl.xe_weight or {other_remedy}."
    )


def _collect_validations(records: Sequence[Mapping[str, Any]], start_cider: float | None) -> list[_Validation]:
    """Returns the validations that follow a logged reward. The starting model counts as one at step 0."""
    validations: list[_Validation] = []
    recent_rewards: list[float] = []
    for record in records:
        if "reward" in record:
            if start_cider is not None and not validations:
                validations.append(_Validation(step=0, cider=start_cider, reward=record["reward"]))
            recent_rewards.append(record["reward"])
        elif "val_cider" in record and recent_rewards:
            validations.append(_Validation(record["step"], cider=record["val_cider"], reward=fmean(recent_rewards)))
            recent_rewards = []
    return validations
