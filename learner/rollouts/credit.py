"""Credit assignment: pure functions from the rewards' answer to an advantage for each token."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from capcritic.learner.policies.vocabulary import END
from capcritic.learner.rollouts.rollout import Rollout

if TYPE_CHECKING:  # The device check imports this module where only torch is installed.
    from capcritic.common.messages import ScoreAnswer

Value = TypeVar("Value")

# A smaller advantage moves no weight. CIDEr-D gives such values to a caption that is far too long, and they would fill
# the backward pass with subnormal numbers, on which a CPU is 30 times as slow.
_SMALLEST_ADVANTAGE = 1e-15


def assign_credit(
    answer: "ScoreAnswer", rollout: Rollout, gamma: float, horizon: int | None = None, rows: slice = slice(None)
) -> Rollout:
    """Returns the rollout with the advantage of each token. `rows` says which of the answer's captions it has.

    A token gets its own advantage or its clause's if the answer has those, and otherwise its caption's, discounted by
    `discount`.
    """
    if rollout.candidates is not None:
        return _assign_word_credit(answer, rollout, rows)

    if answer.items[0].span_advantages is not None:
        stretches = _by_caption(item.span_advantages for item in answer.items)
        token_advantages = spread_over_tokens(stretches[rows], rollout)
    else:
        advantages = rollout.log_probs.new_tensor(caption_advantages(answer)[rows])
        token_advantages = discount(advantages, rollout.mask, gamma, horizon)
    return rollout.with_advantages(_flush_to_zero(token_advantages))


def _assign_word_credit(answer: "ScoreAnswer", rollout: Rollout, rows: slice) -> Rollout:
    """Pads the answer's advantages to the shape of the rollout. A candidate that was not sent gets 0."""
    assert rollout.candidates is not None
    of_tokens = _by_caption(item.token_advantages for item in answer.items)
    of_candidates = _by_caption(item.candidate_advantages for item in answer.items)

    _, max_length, candidate_count = rollout.candidates.tokens.shape
    token_advantages = [_padded(advantages, max_length, 0.0) for advantages in of_tokens[rows]]

    candidate_advantages = []
    for positions in of_candidates[rows]:
        padded_positions = [_padded(advantages, candidate_count, 0.0) for advantages in positions]
        candidate_advantages.append(_padded(padded_positions, max_length, [0.0] * candidate_count))

    return rollout.with_advantages(
        _flush_to_zero(rollout.log_probs.new_tensor(token_advantages)),
        _flush_to_zero(rollout.log_probs.new_tensor(candidate_advantages)),
    )


def _padded(values: list[Value], length: int, padding: Value) -> list[Value]:
    return values + [padding] * (length - len(values))


def _flush_to_zero(advantages: Tensor) -> Tensor:
    return advantages.masked_fill(advantages.abs() < _SMALLEST_ADVANTAGE, 0)


def spread_over_tokens(stretches_by_caption: list[list[tuple[int, int, float]]], rollout: Rollout) -> Tensor:
    """Gives each token the advantage of the stretch that its last character is in, and the end token the last one's."""
    token_ends = rollout.offsets[:, :, 1].contiguous()
    is_end_token = (rollout.tokens == END).cpu()

    by_caption = []
    for row, stretches in enumerate(stretches_by_caption):
        stretch_ends = torch.tensor([end for _, end, _ in stretches])
        advantages = torch.tensor([advantage for _, _, advantage in stretches])
        indices = torch.searchsorted(stretch_ends, token_ends[row]).masked_fill(is_end_token[row], len(stretches) - 1)
        by_caption.append(advantages[indices])
    return torch.stack(by_caption).to(rollout.log_probs) * rollout.mask


def caption_advantages(answer: "ScoreAnswer") -> list[float]:
    """Returns the advantage of each caption, in the order in which the captions were sent."""
    return _by_caption(item.advantages for item in answer.items)


def _by_caption(values_by_item: Iterable[list[Value] | None]) -> list[Value]:
    """Joins one field of an answer's items into a single list, with an entry for each caption."""
    values: list[Value] = []
    for item_values in values_by_item:
        values.extend(item_values or ())
    return values


def discount(advantages: Tensor, mask: Tensor, gamma: float, horizon: int | None = None) -> Tensor:
    """Spreads `advantages` [captions] over the tokens of `mask` [captions, length], and gives padding 0.

    Token t, counted from 1, gets `advantage * gamma ** (T - t)`. T is `horizon`, or else the length of its caption.
    """
    last_position = horizon or mask.sum(1, keepdim=True)
    tokens_after = last_position - mask.cumsum(1)
    factors = torch.pow(gamma, tokens_after.to(advantages.dtype))
    return advantages[:, None] * factors * mask
