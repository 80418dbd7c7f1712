"""Multinomial and greedy decoding, for any captioner."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils import parametrize

from capcritic.learner.policies.captioner import Captioner, State, row_count
from capcritic.learner.policies.step_gradients import summed_in_place
from capcritic.learner.policies.vocabulary import END, Vocabulary

Choose = Callable[[Tensor, int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the log-probabilities, the position, some captions' numbers and each one's row: their tokens and entropies."""
_TOKENS_BETWEEN_LOOKS = 4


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
    static: bool | None = None,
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
        return _decode(model, state, max_length, draw, static, copies, temperature)


@torch.no_grad()
def greedy(model: Captioner, state: State, max_length: int, static: bool | None = None) -> Captions:
    def likeliest(log_probs: Tensor, position: int, rows: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        return never_empty(log_probs, position).argmax(1)[prefixes], log_probs.new_zeros(len(rows))

    return Captions(_decode(model, state, max_length, likeliest, static).tokens)


def never_empty(log_probs: Tensor, position: int) -> Tensor:
    """For searches: to a weak model, saying nothing is likelier than any one sentence."""
    if position:
        return log_probs
    return log_probs.masked_fill(torch.arange(log_probs.shape[1], device=log_probs.device) == END, -torch.inf)


@parametrize.cached()  # Normalised weights are computed once, and not for each token.
def _decode(
    model: Captioner,
    state: State,
    max_length: int,
    choose: Choose,
    static: bool | None,
    copies: int = 1,
    temperature: float = 1.0,
) -> Samples:
    """A CPU's time goes into arithmetic, and a GPU's into waiting for the host, so each has its own loop."""
    is_static = model.device.type != "cpu" if static is None else static
    return (_with_static_shapes if is_static else _with_fewest_rows)(
        model, state, max_length, choose, copies, temperature
    )


def _with_static_shapes(
    model: Captioner, state: State, max_length: int, choose: Choose, copies: int, temperature: float
) -> Samples:
    """Every caption keeps its row to the end, so the host never waits for the device, and a graph can be captured."""
    total, words = row_count(state) * copies, len(model.vocabulary)
    rows = torch.arange(total, device=model.device)
    prefixes, tokens = rows // copies, rows.new_full((row_count(state),), END)
    finished, lookout, steps = torch.zeros_like(rows, dtype=torch.bool), _Lookout(), []
    for position in range(max_length):
        logits, state = model.step(state, tokens)
        log_probs = model.policy(logits, temperature)
        tokens, entropies = choose(log_probs.detach(), position, rows, prefixes)
        tokens = tokens.masked_fill(finished, END)
        finished, chosen = tokens == END, log_probs.flatten().index_select(0, prefixes * words + tokens)
        steps.append((tokens, chosen, entropies, position * total + prefixes))
        if position == 0:  # An image's captions share the first step, which for a pretrained model has the prompt.
            state, prefixes = model.select(state, prefixes), rows
        elif position % _TOKENS_BETWEEN_LOOKS == 0 and lookout.has_seen_all(finished):
            break
    columns = zip(zip(*steps, strict=True), (END, 0, 0, 0), strict=True)
    return Samples(*(pad(torch.stack(each, 1), (0, max_length - len(steps)), value=value) for each, value in columns))


class _Lookout:
    """Learns that every caption has ended some tokens late, since it reads only what the GPU has sent already."""

    def __init__(self) -> None:
        self._asked: tuple[Tensor, torch.cuda.Event] | None = None

    def has_seen_all(self, finished: Tensor) -> bool:
        if not finished.is_cuda or torch.cuda.is_current_stream_capturing():
            return False
        if self._asked:
            answer, arrival = self._asked
            if not arrival.query():
                return False
            if answer.item():
                return True
        answer = finished.all().to("cpu", non_blocking=True)
        self._asked = answer, torch.cuda.current_stream(finished.device).record_event()
        return False


def _with_fewest_rows(
    model: Captioner, state: State, max_length: int, choose: Choose, copies: int, temperature: float
) -> Samples:
    """The model has one row for each distinct prefix that has not ended, and `prefixes` says which is each caption's.

    An image's samples often begin alike, and the more so the longer it is trained.
    """
    total, words = row_count(state) * copies, len(model.vocabulary)
    rows = torch.arange(total, device=model.device)
    prefixes, inputs = rows // copies, rows.new_full((row_count(state),), END)
    steps = []
    for position in range(max_length):
        logits, state = model.step(state, inputs)
        log_probs = model.policy(logits, temperature)
        tokens, entropies = choose(log_probs.detach(), position, rows, prefixes)
        extended = prefixes * words + tokens
        chosen = log_probs.flatten().index_select(0, extended)
        steps.append((rows * max_length + position, tokens, chosen, entropies, position * total + prefixes))
        going = (tokens != END).nonzero()[:, 0]
        if len(going) == 0:
            break
        rows, (extended, prefixes) = rows[going], extended[going].unique(return_inverse=True)
        state, inputs = model.select(state, extended // words), extended % words

    places, tokens, log_probs, entropies, prefixes = map(torch.cat, zip(*steps, strict=True))

    def padded(values: Tensor, padding: int) -> Tensor:
        return values.new_full((total * max_length,), padding).index_copy(0, places, values).view(total, max_length)

    return Samples(padded(tokens, END), padded(log_probs, 0), padded(entropies, 0), padded(prefixes, 0))
