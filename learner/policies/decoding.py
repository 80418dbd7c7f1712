"""Sampling and greedy decoding, for any captioner."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from capcritic.learner.policies.captioner import Captioner, State, row_count
from capcritic.learner.policies.captions import Candidates, Captions, Samples
from capcritic.learner.policies.step_gradients import accumulate_gradients_in_place
from capcritic.learner.policies.vocabulary import END

ChooseTokens = Callable[[Tensor, int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""A function `(log_probs, position, captions, model_rows)` that returns the next token and entropy of some captions.

`log_probs` is [rows, vocabulary]. `captions` has the indices of the captions to extend, and `model_rows` has the row of
`log_probs` that each of them continues from.
"""

# The number of tokens between two checks, on a GPU, of whether every caption has ended.
_FINISH_CHECK_INTERVAL = 4


class _DecodingOptions(NamedTuple):
    """The arguments of `sample` with the same names. The defaults suit greedy decoding."""

    copies: int = 1
    temperature: float = 1.0
    candidate_count: int = 0


def draw_uniforms(model: Captioner, rows: int, max_length: int) -> Tensor:
    """Draws a uniform random number for each token of `rows` captions, as [max_length, rows, 1].

    They are drawn up front, so that a caption does not depend on which other captions share its batch.
    """
    return torch.rand(max_length, rows, 1, device=model.device)


def sample(
    model: Captioner,
    state: State,
    max_length: int,
    static: bool | None = None,
    uniforms: Tensor | None = None,
    copies: int = 1,
    temperature: float = 1.0,
    candidate_count: int = 0,
) -> Samples:
    """Samples `copies` captions for each row of `state`. The captions of one row are adjacent in the result.

    `uniforms` are from `draw_uniforms`, and are drawn here if they are not given. `static` selects the loop with static
    shapes, which is the default on any device but the CPU. `candidate_count` is how many of the likeliest tokens to
    keep at each position.
    """
    if uniforms is None:
        uniforms = draw_uniforms(model, row_count(state) * copies, max_length)

    def draw(log_probs: Tensor, position: int, captions: Tensor, model_rows: Tensor) -> tuple[Tensor, Tensor]:
        # Inverting the cumulative distribution is far cheaper than torch.multinomial, which draws once for each word.
        probs = log_probs.exp()
        cumulative = probs.cumsum(1).index_select(0, model_rows)
        thresholds = uniforms[position, captions] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, thresholds, right=True).squeeze(1).clamp_(max=probs.shape[1] - 1)
        entropies = -probs.mul_(log_probs).sum(1)[model_rows]
        return tokens, entropies

    with accumulate_gradients_in_place(model) if model.accumulates_step_gradients else nullcontext():
        options = _DecodingOptions(copies, temperature, min(candidate_count, len(model.vocabulary)))
        return _decode(model, state, max_length, draw, options, static=static)


@torch.no_grad()
def greedy(model: Captioner, state: State, max_length: int, static: bool | None = None) -> Captions:
    """Decodes one caption for each row of `state`, by always taking the likeliest token."""

    def likeliest(log_probs: Tensor, position: int, captions: Tensor, model_rows: Tensor) -> tuple[Tensor, Tensor]:
        tokens = forbid_empty_caption(log_probs, position).argmax(1)[model_rows]
        return tokens, log_probs.new_zeros(len(captions))

    return Captions(_decode(model, state, max_length, likeliest, _DecodingOptions(), static=static).tokens)


def forbid_empty_caption(log_probs: Tensor, position: int) -> Tensor:
    """Returns `log_probs` with `END` ruled out as the first token.

    Greedy and beam search need this, because to a weak model an empty caption is likelier than any one sentence.
    """
    if position > 0:
        return log_probs
    is_end = torch.arange(log_probs.shape[1], device=log_probs.device) == END
    return log_probs.masked_fill(is_end, -torch.inf)


@parametrize.cached()  # Normalised weights are computed once, and not for each token.
def _decode(
    model: Captioner,
    state: State,
    max_length: int,
    choose: ChooseTokens,
    options: _DecodingOptions,
    *,
    static: bool | None,
) -> Samples:
    """Runs the decoding loop that suits the device. A CPU is limited by arithmetic, and a GPU by waits for the host."""
    if static is None:
        static = model.device.type != "cpu"
    loop = _decode_with_static_shapes if static else _decode_distinct_prefixes
    state = model.start_decoding(state, row_count(state) * options.copies, max_length)
    return loop(model, state, max_length, choose, options)


class _Step(NamedTuple):
    """The values of the fields of `Samples` at one position."""

    tokens: Tensor
    log_probs: Tensor
    entropies: Tensor
    prefixes: Tensor
    candidates: Candidates | None


def _likeliest_tokens(log_probs: Tensor, model_rows: Tensor, count: int) -> Candidates | None:
    """Returns the `count` likeliest next tokens of the captions that continue from `model_rows`, or None for 0."""
    if not count:
        return None
    top_log_probs, top_tokens = log_probs.topk(count)
    return Candidates(top_tokens.index_select(0, model_rows), top_log_probs.index_select(0, model_rows))


def _join_steps(steps: list[_Step], join: Callable[[list[Tensor], int], Tensor]) -> Samples:
    """Builds `Samples` by calling `join(values_by_position, padding)` for each field."""
    candidates = None
    candidates_by_position = [step.candidates for step in steps if step.candidates is not None]
    if candidates_by_position:
        candidates = Candidates(
            tokens=join([position.tokens for position in candidates_by_position], END),
            log_probs=join([position.log_probs for position in candidates_by_position], 0),
        )

    return Samples(
        tokens=join([step.tokens for step in steps], END),
        log_probs=join([step.log_probs for step in steps], 0),
        entropies=join([step.entropies for step in steps], 0),
        prefixes=join([step.prefixes for step in steps], 0),
        candidates=candidates,
    )


def _decode_with_static_shapes(
    model: Captioner, state: State, max_length: int, choose: ChooseTokens, options: _DecodingOptions
) -> Samples:
    """Decodes with one row for each caption throughout, so the host never waits and a CUDA graph can be captured."""
    caption_count = row_count(state) * options.copies
    vocabulary_size = len(model.vocabulary)
    captions = torch.arange(caption_count, device=model.device)
    model_rows = captions // options.copies
    tokens = captions.new_full((row_count(state),), END)
    finished = torch.zeros_like(captions, dtype=torch.bool)
    finish_check = _AsyncFinishCheck()

    steps = []
    for position in range(max_length):
        logits, state = model.step(state, tokens)
        log_probs = model.policy(logits, options.temperature)
        tokens, entropies = choose(log_probs.detach(), position, captions, model_rows)
        tokens = tokens.masked_fill(finished, END)
        finished = tokens == END

        token_log_probs = log_probs.flatten().index_select(0, model_rows * vocabulary_size + tokens)
        prefixes = position * caption_count + model_rows
        candidates = _likeliest_tokens(log_probs, model_rows, options.candidate_count)
        steps.append(_Step(tokens, token_log_probs, entropies, prefixes, candidates))

        if position == 0:  # An image's captions share the first step, in which a pretrained model reads its prompt.
            state = model.select(state, model_rows)
            model_rows = captions
        elif position % _FINISH_CHECK_INTERVAL == 0 and finish_check.all_finished(finished):
            break

    def stack_and_pad(columns: list[Tensor], padding: int) -> Tensor:
        padding_column = torch.full_like(columns[0], padding)
        return torch.stack(columns + [padding_column] * (max_length - len(steps)), dim=1)

    return _join_steps(steps, stack_and_pad)


class _AsyncFinishCheck:
    """Finds out that every caption has ended without waiting for the GPU, and therefore a few tokens late."""

    def __init__(self) -> None:
        self._pending_copy: tuple[Tensor, torch.cuda.Event] | None = None

    def all_finished(self, finished: Tensor) -> bool:
        """Returns True if an earlier call's flags have reached the host and are all set. Otherwise it sends these."""
        if not finished.is_cuda or torch.cuda.is_current_stream_capturing():
            return False

        if self._pending_copy:
            earlier_flag, copy_done = self._pending_copy
            if not copy_done.query():
                return False
            if earlier_flag.item():
                return True

        flag = finished.all().to("cpu", non_blocking=True)
        self._pending_copy = (flag, torch.cuda.current_stream(finished.device).record_event())
        return False


def _decode_distinct_prefixes(
    model: Captioner, state: State, max_length: int, choose: ChooseTokens, options: _DecodingOptions
) -> Samples:
    """Decodes with one row for each distinct prefix that has not ended, which takes the least arithmetic.

    An image's samples often begin alike, and more so the longer the model is trained.
    """
    caption_count = row_count(state) * options.copies
    vocabulary_size = len(model.vocabulary)
    captions = torch.arange(caption_count, device=model.device)  # Only those that have not ended stay in it.
    model_rows = captions // options.copies
    inputs = captions.new_full((row_count(state),), END)

    steps = []
    output_indices = []
    for position in range(max_length):
        logits, state = model.step(state, inputs)
        log_probs = model.policy(logits, options.temperature)
        tokens, entropies = choose(log_probs.detach(), position, captions, model_rows)

        # A row and a token, packed into one number. Captions with the same number share a row in the next step.
        continuations = model_rows * vocabulary_size + tokens
        token_log_probs = log_probs.flatten().index_select(0, continuations)
        prefixes = position * caption_count + model_rows
        candidates = _likeliest_tokens(log_probs, model_rows, options.candidate_count)
        steps.append(_Step(tokens, token_log_probs, entropies, prefixes, candidates))
        output_indices.append(captions * max_length + position)

        unfinished = (tokens != END).nonzero()[:, 0]
        if len(unfinished) == 0:
            break
        captions = captions[unfinished]
        distinct_continuations, model_rows = continuations[unfinished].unique(return_inverse=True)
        state = model.select(state, distinct_continuations // vocabulary_size)
        inputs = distinct_continuations % vocabulary_size

    flat_indices = torch.cat(output_indices)

    def scatter(values_by_position: list[Tensor], padding: int) -> Tensor:
        values = torch.cat(values_by_position)
        padded = values.new_full((caption_count * max_length, *values.shape[1:]), padding)
        return padded.index_copy(0, flat_indices, values).unflatten(0, (caption_count, max_length))

    return _join_steps(steps, scatter)
