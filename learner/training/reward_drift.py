"""Noticing a captioner that learns to please its reward at the cost of its captions."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

# From one validation to the next, CIDEr on a thousand images wanders by a few percent.
# On fewer, it wanders further.
_NOTABLE_FALL, _FOR_IMAGES, _ALWAYS_NOTABLE = 0.05, 1000, 0.3


class _Point(NamedTuple):
    step: int
    cider: float
    reward: float
    """The training reward's mean since the validation before."""


def drift_warning(
    records: Sequence[Mapping[str, Any]], start_cider: float | None, images: int = _FOR_IMAGES
) -> str | None:
    """What to say if the newest validation in a stage's log is well below its best, though the reward has risen."""
    points: list[_Point] = []
    rewards: list[float] = []
    for record in records:
        if "reward" in record:
            if start_cider is not None and not points:
                points.append(_Point(0, start_cider, record["reward"]))
            rewards.append(record["reward"])
        elif "val_cider" in record and rewards:
            points.append(_Point(record["step"], record["val_cider"], fmean(rewards)))
            rewards = []
    if not points:
        return None
    best, now = max(points, key=lambda point: point.cider), points[-1]
    has_risen = round(now.reward, 3) > round(best.reward, 3)  # By enough to show in the message.
    notable = min(_NOTABLE_FALL * max(_FOR_IMAGES / images, 1) ** 0.5, _ALWAYS_NOTABLE)
    if not has_risen or now.cider >= (1 - notable) * best.cider:
        return None
    trains_on_cider = any("reward_cider" in record for record in records)
    return (
        f"Since step {best.step:,}, the reward has risen from {best.reward:.3f} to {now.reward:.3f} while validation "
        f"CIDEr has fallen from {best.cider:.3f} to {now.cider:.3f}. The captioner may be exploiting the reward: read "
        f"its captions, and try a higher rl.xe_weight or {'rl.kl_weight' if trains_on_cider else 'a share of cider'}."
    )
