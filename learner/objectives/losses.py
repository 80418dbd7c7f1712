"""The training losses. The RL losses are functions of a `Rollout`."""

from torch import Tensor
from torch.nn import functional

from capcritic.learner.policies.captioner import Captioner, State
from capcritic.learner.policies.decoding import Captions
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
    because dividing by a sampled length would bias the gradient.
    """
    assert rollout.advantages is not None, "The rollout has not been scored."
    return -(rollout.advantages * rollout.log_probs).sum() / captions_in_update


def kl_loss(rollout: Rollout, captions_in_update: int) -> Tensor:
    """Returns a surrogate loss whose gradient is that of KL(policy || reference model), averaged over captions.

    The KL penalty is applied as a reward-to-go: a token's weight is the sum of the log-ratios from it to the end.
    """
    penalty_to_go = log_ratios(rollout).flip(1).cumsum(1).flip(1)
    return (penalty_to_go * rollout.log_probs).sum() / captions_in_update


def log_ratios(rollout: Rollout) -> Tensor:
    """Returns log(policy / reference model) for each token, without a gradient, and 0 for padding.

    The sum over a caption is that caption's estimate of the KL divergence.
    """
    assert rollout.reference_log_probs is not None, "The rollout was sampled without a reference model."
    return (rollout.log_probs - rollout.reference_log_probs).detach() * rollout.mask
