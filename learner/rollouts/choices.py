"""Describes sampled captions token by token, for the rewards to give credit by word."""

from capcritic.common.token_choices import MAX_TOKEN_CHARACTERS, TokenChoices, TokenText
from capcritic.learner.policies.captions import Samples
from capcritic.learner.policies.vocabulary import END, Vocabulary

CANDIDATES_PER_TOKEN = 6
# Most positions have only a few likely tokens. Scoring the others would cost much, and remove little noise.
_MIN_CANDIDATE_PROBABILITY = 0.03


def describe_choices(samples: Samples, vocabulary: Vocabulary) -> list[TokenChoices]:
    """Returns each caption's tokens with their candidates, which are the first of those in `samples.candidates`."""
    assert samples.candidates is not None, "The captions were sampled without candidates."
    probabilities = samples.candidates.log_probs.detach().exp().clamp(max=1)
    is_listed = probabilities >= _MIN_CANDIDATE_PROBABILITY
    is_drawn = samples.candidates.tokens == samples.tokens[:, :, None]

    # Only the listed candidates are converted, since they are a small part of the padded tensors.
    is_listed &= samples.mask[:, :, None]
    listed_texts = [_text_of(token, vocabulary) for token in samples.candidates.tokens[is_listed].tolist()]
    listed = list(zip(listed_texts, probabilities[is_listed].tolist(), strict=True))

    lengths = samples.mask.sum(1).tolist()
    tokens = samples.tokens.tolist()
    listed_counts = is_listed.sum(2).tolist()
    is_candidate = (is_listed & is_drawn).any(2).tolist()

    choices = []
    start = 0
    for row, length in enumerate(lengths):
        candidates = []
        for count in listed_counts[row][:length]:
            candidates.append(listed[start : start + count])
            start += count
        texts = [_text_of(token, vocabulary) for token in tokens[row][:length]]
        choices.append(TokenChoices(tokens=texts, candidates=candidates, is_candidate=is_candidate[row][:length]))
    return choices


def _text_of(token: int, vocabulary: Vocabulary) -> TokenText:
    if token == END:
        return None
    return vocabulary.added_text(token)[:MAX_TOKEN_CHARACTERS]
