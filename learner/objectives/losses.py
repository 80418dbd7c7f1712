"""The training losses. The RL losses are functions of a `Rollout`."""

from torch import Tensor
from torch.nn import functional

from capcritic.learner.policies.captioner import Captioner, State
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.large_captioner import LargeCaptioner, Part
from capcritic.learner.policies.teacher_forcing import teacher_forced_logits
from capcritic.learner.rollouts.rollout import Rollout


def cross_entropy_loss(model: Captioner, state: State, captions: Captions) -> Tensor:
    """Returns the mean negative log-likelihood per token of `captions`."""
    logits = teacher_forced_logits(model, state, captions)
    return functional.cross_entropy(logits, captions.tokens[captions.mask])


def cross_entropy_of_part(model: LargeCaptioner, part: Part, captions: Captions) -> Tensor:
    """Returns `cross_entropy_loss` for one part of a large model's batch."""
    log_probs = model.token_log_probs(part, captions, lambda logits: logits.float().log_softmax(1))
    return -log_probs.sum() / captions.mask.sum()


def reinforce_loss(rollout: Rollout, captions_in_update: int) -> Tensor:
    """Returns the policy-gradient loss, -1/N sum_i sum_t A_it log p(w_it).

    N is the number of captions in the whole update, over all micro-batches and learners. It does not count tokens,
    because dividing by a sampled length would bias the gradient. With credit by word, each position also adds the
    expected advantage of its candidates.
    """
    assert rollout.advantages is not None, "The rollout has not been scored."
    objective = (rollout.advantages * rollout.log_probs).sum()
    if rollout.candidates is not None:
        assert rollout.candidate_advantages is not None
        objective = objective + (rollout.candidate_advantages * rollout.candidates.log_probs.exp()).sum()
    return -objective / captions_in_update


def kl_loss(rollout: Rollout, captions_in_update: int) -> Tensor:
    """Returns a surrogate loss whose gradient is that of KL(policy || reference model), averaged over captions.

    The KL penalty is applied as a reward-to-go: a token's weight is the sum of the log-ratios from it to the end.
    """
    if rollout.candidates is not None:
        return _kl_over_candidates(rollout) / captions_in_update
    return (_sum_to_end(log_ratios(rollout)) * rollout.log_probs).sum() / captions_in_update


def _kl_over_candidates(rollout: Rollout) -> Tensor:
    """Returns a surrogate with the same expected gradient as the sampled one, and far less noise.

    Each position's divergence is summed exactly over its candidates. Only a token that is not among them is a sample.
    """
    assert rollout.candidates is not None
    assert rollout.reference_candidates is not None
    candidate_log_ratios = (rollout.candidates.log_probs - rollout.reference_candidates.log_probs).detach()
    candidate_log_ratios = candidate_log_ratios.nan_to_num(nan=0)  # Both models may give a token a logit of -inf.
    over_candidates = (rollout.candidates.log_probs.exp() * candidate_log_ratios).sum(2) * rollout.mask

    is_candidate = (rollout.candidates.tokens == rollout.tokens[:, :, None]).any(2)
    over_others = log_ratios(rollout).masked_fill(is_candidate, 0)

    divergences = over_candidates.detach() + over_others
    later_divergences = _sum_to_end(divergences) - divergences
    return over_candidates.sum() + ((over_others + later_divergences) * rollout.log_probs).sum()


def _sum_to_end(values: Tensor) -> Tensor:
    """Returns, at each position of `values` [captions, length], the sum from that position to the end of its row."""
    return values.flip(1).cumsum(1).flip(1)


def log_ratios(rollout: Rollout) -> Tensor:
    """Returns log(policy / reference model) for each token, without a gradient, and 0 for padding.

    The sum over a caption is that caption's estimate of the KL divergence.
    """
    assert rollout.reference_log_probs is not None, "The rollout was sampled without a reference model."
    return (rollout.log_probs - rollout.reference_log_probs).detach() * rollout.mask
