"""Multinomial and greedy decoding, for any captioner."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from capcritic.learner.policies.captioner import Captioner, State, row_count
from capcritic.learner.policies.step_gradients import summed_in_place
from capcritic.learner.policies.vocabulary import END, Vocabulary

# Finding the finished rows makes the host wait for a GPU, so there it is done only every few tokens.
_TOKENS_BETWEEN_DROPS_ON_GPU = 4


@dataclass(frozen=True)
class Captions:
    """Tokens [rows, length], padded with the end token. A row without one was cut off at the length limit."""

    tokens: Tensor

    @property
    def mask(self) -> Tensor:
        """True for each caption's own tokens, its end token included."""
        is_end = (self.tokens == END).long()
        return is_end.cumsum(1) - is_end == 0

    def spell(self, vocabulary: Vocabulary) -> tuple[list[str], list[bool]]:
        """Each caption's text, and whether it ended."""
        rows = self.tokens.tolist()
        return [vocabulary.decode(row) for row in rows], [row[-1] == END for row in rows]


@dataclass(frozen=True)
class Samples(Captions):
    """These tensors are shaped like the tokens, and mean nothing outside `mask`."""

    log_probs: Tensor
    """Carries the gradient, so an LSTM's update needs no second pass over the captions."""
    entropies: Tensor
    prefixes: Tensor
    """Equal for tokens that were drawn from one distribution, after the same words about the same image.

    A first token has the number of its image, and later ones have higher numbers.
    """


def draw_uniforms(model: Captioner, rows: int, max_length: int) -> Tensor:
    """One uniform number per token, drawn up front, so that a caption does not depend on which rows are beside it."""
    return torch.rand(max_length, rows, 1, device=model.device)


def sample(
    model: Captioner,
    state: State,
    max_length: int,
    drop_every: int | None = None,
    uniforms: Tensor | None = None,
    copies: int = 1,
    temperature: float = 1.0,
) -> Samples:
    """`copies` captions for each of the state's rows, one row's after another's."""
    # Inverting the cumulative distribution is far cheaper than torch.multinomial's draw per vocabulary word.
    uniform = draw_uniforms(model, row_count(state) * copies, max_length) if uniforms is None else uniforms

    def draw(log_probs: Tensor, position: int, rows: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        probs = log_probs.exp()
        cumulative = probs.cumsum(1).index_select(0, prefixes)
        tokens = torch.searchsorted(cumulative, uniform[position, rows] * cumulative[:, -1:], right=True)
        return tokens.squeeze(1).clamp_(max=probs.shape[1] - 1), -probs.mul_(log_probs).sum(1)[prefixes]

    with summed_in_place(model):
        return _decode(model, state, max_length, draw, drop_every, copies, temperature)


@torch.no_grad()
def greedy(model: Captioner, state: State, max_length: int, drop_every: int | None = None) -> Captions:
    def likeliest(log_probs: Tensor, position: int, rows: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        return never_empty(log_probs, position).argmax(1)[prefixes], log_probs.new_zeros(len(rows))

    return Captions(_decode(model, state, max_length, likeliest, drop_every).tokens)


def never_empty(log_probs: Tensor, position: int) -> Tensor:
    """For searches: to a weak model, saying nothing is likelier than any one sentence."""
    return log_probs if position else log_probs.index_fill(1, torch.tensor(END, device=log_probs.device), -torch.inf)


@parametrize.cached()  # Normalised weights are computed once, and not for each token.
def _decode(
    model: Captioner,
    state: State,
    max_length: int,
    choose: Callable[[Tensor, int, Tensor, Tensor], tuple[Tensor, Tensor]],
    drop_every: int | None,
    copies: int = 1,
    temperature: float = 1.0,
) -> Samples:
    """`choose(log_probs, position, rows, prefixes)` gives the next token, and its entropy, for the captions `rows`.

    The model has one row for each distinct prefix, and `prefixes` says which is each caption's. An image's samples
    often begin alike, and the more so the longer it is trained.
    """
    drop_every = drop_every or (1 if model.device.type == "cpu" else _TOKENS_BETWEEN_DROPS_ON_GPU)
    total, words = row_count(state) * copies, len(model.vocabulary)
    rows = torch.arange(total, device=model.device)
    prefixes, inputs = rows // copies, rows.new_full((row_count(state),), END)
    finished = torch.zeros_like(rows, dtype=torch.bool)
    steps = []
    for position in range(max_length):
        logits, state = model.step(state, inputs)
        log_probs = model.policy(logits, temperature)
        tokens, entropies = choose(log_probs.detach(), position, rows, prefixes)
        tokens = tokens.masked_fill(finished, END)
        finished, extended = tokens == END, prefixes * words + tokens
        chosen = log_probs.flatten().index_select(0, extended)
        steps.append((rows * max_length + position, tokens, chosen, entropies, position * total + prefixes))
        if (position + 1) % drop_every == 0:
            going = (~finished).nonzero()[:, 0]
            if len(going) == 0:
                break
            rows, finished = rows[going], finished[going]
            extended, prefixes = extended[going].unique(return_inverse=True)
        else:
            prefixes = torch.arange(len(rows), device=model.device)
        state, inputs = model.select(state, extended // words), extended % words

    places, tokens, log_probs, entropies, prefixes = map(torch.cat, zip(*steps, strict=True))

    def padded(values: Tensor, padding: int) -> Tensor:
        return values.new_full((total * max_length,), padding).index_copy(0, places, values).view(total, max_length)

    return Samples(padded(tokens, END), padded(log_probs, 0), padded(entropies, 0), padded(prefixes, 0))
