"""Optional facts about a reward, which change how it is trained on, served or shown."""

from dataclasses import dataclass

from capcritic.reward_server.rewards.base import Reward


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Optional facts about a reward. A reward sets its `traits` attribute if the defaults do not describe it."""

    title: str = ""
    """The reward's key in `evaluate`'s scores, if that is not its name."""
    cited_model: str = ""
    """The model to name in an evaluation's signature, for a metric that papers cite together with its model."""
    corpus_reason: str = "it is fitted to other images' captions"
    """Why the reward needs a corpus, as a clause for error messages."""
    needs_kl_penalty: bool | None = None
    """Whether training on this reward alone would ruin the captions' fluency.

    The default is True for a reward that reads no references.
    """
    shares_state: bool = False
    """Whether a validation split is scored with the training split's state, instead of with a state of its own."""
    reads_tokens: bool = True
    """Whether the reward reads `batch.tokenized`. If so, evaluation warns when the tokenizer cannot split the text."""
    reads_sentences: bool = False
    """Whether the reward's cost grows with the number of sentences.

    If so, a caption with too many sentences is scored as empty.
    """
    scores_prefixes: bool = False
    """Whether credit by word scores unfinished captions with the reward, which then gets dozens of times the texts."""
    lower_is_better: tuple[str, ...] = ()
    """The names of the parts that count faults, so that a comparison calls the lower score the better one."""
    metric_only: bool = False
    """Whether only `evaluate` may use the reward, because it is too slow for training."""


_DEFAULT_TRAITS = Traits()


def get_traits(reward: Reward) -> Traits:
    return getattr(reward, "traits", _DEFAULT_TRAITS)


def reward_title(reward: Reward, name: str) -> str:
    """Returns the key in `evaluate`'s scores of the reward that is called `name`."""
    return get_traits(reward).title or name


def shares_state(reward: Reward) -> bool:
    return get_traits(reward).shares_state


def needs_kl_penalty(reward: Reward) -> bool:
    """Returns whether training on this reward alone needs a KL penalty to keep the captions fluent."""
    declared = get_traits(reward).needs_kl_penalty
    if declared is None:
        return "references" not in reward.needs
    return declared
