"""The metrics of one RL step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from capcritic.common.caption_stats import caption_stats
from capcritic.common.messages import ScoreAnswer
from capcritic.learner.rollouts.credit import caption_advantages
from capcritic.learner.rollouts.rollout import Rollout


class StepMetrics:
    """The values that one learner measures during an RL step, by metric name."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, value: float) -> None:
        self.values[name].append(value)

    def extend(self, name: str, values: Iterable[float]) -> None:
        self.values[name].extend(values)

    def add_rollout(self, rollout: Rollout) -> None:
        """Records the entropy of the tokens, and the length and endings of the captions."""
        self.extend("entropy", rollout.entropies[rollout.mask].tolist())
        for name, mean in caption_stats(rollout.texts, rollout.vocabulary.tokenizer).items():
            # The mean counts once for each caption, since micro-batches may differ in size.
            self.extend(name, [mean] * len(rollout.texts))

    def add_answer(self, answer: ScoreAnswer) -> None:
        """Records the advantage, reward, baseline and reward components of each caption."""
        advantages = caption_advantages(answer)
        self.extend("advantage", advantages)
        self.extend("advantage_abs", map(abs, advantages))

        for item in answer.items:
            too_long = item.too_long or [False] * len(item.rewards)
            self.extend("reward", item.rewards)
            self.extend("baseline", item.baselines or ())
            self.extend("too_long", map(float, too_long))
            for name, values in item.components.items():
                self.extend(f"reward_{name}", values)


def summarize(by_learner: Sequence[StepMetrics]) -> dict[str, float]:
    """Reduces all the learners' values to one number for each metric."""
    merged = StepMetrics()
    for metrics in by_learner:
        for name, values in metrics.values.items():
            merged.extend(name, values)

    summary = {}
    for name, values in merged.values.items():
        if name in ("loss", "xe_loss"):  # Each value is already a share of the whole batch's loss.
            summary[name] = sum(values)
        elif name == "reward_wait":  # The learners wait at the same time.
            summary[name] = sum(values) / len(by_learner)
        else:
            summary[name] = fmean(values)
    return summary
