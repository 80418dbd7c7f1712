"""Teacher forcing: a captioner's logits and log-probabilities for captions that are already known."""

from torch import Tensor
from torch.nn import functional

from capcritic.learner.policies.captioner import Captioner, State
from capcritic.learner.policies.captions import Captions, Samples
from capcritic.learner.policies.vocabulary import END


def teacher_forced_logits(model: Captioner, state: State, captions: Captions) -> Tensor:
    """Returns the logits for each of `captions.tokens[captions.mask]`, given the tokens before it."""
    return model(state, _shift_right(captions), captions.mask)


def rescore(model: Captioner, state: State, samples: Samples, temperature: float = 1.0) -> Samples:
    """Returns `samples` with log-probabilities from one teacher-forced pass of `model`, which can carry a gradient.

    `state` has one row for each image, however many samples an image has.
    """
    mask = samples.mask
    logits, logit_rows = model.forward_samples(state, _shift_right(samples), mask, samples.prefixes)
    all_log_probs = model.policy(logits, temperature)

    vocabulary_size = logits.shape[1]
    tokens = samples.tokens_to_rescore()
    flat_indices = logit_rows[:, None] * vocabulary_size + tokens[mask]
    log_probs = all_log_probs.flatten().index_select(0, flat_indices.flatten())
    return samples.with_log_probs(log_probs.new_zeros(tokens.shape).masked_scatter(mask[:, :, None], log_probs))


def _shift_right(captions: Captions) -> Tensor:
    """Returns the decoder's inputs: `END`, which stands for the start, and then every token but the last."""
    return functional.pad(captions.tokens[:, :-1], (1, 0), value=END)
