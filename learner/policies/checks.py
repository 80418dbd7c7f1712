"""Tries a user's captioner on one small batch, so that a fault shows before training, and names the method."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capcritic.common.errors import CapcriticError
from capcritic.learner.policies.captioner import Captioner, Features, State
from capcritic.learner.policies.vocabulary import END

# The sizes of the trial differ from each other and from usual numbers of layers, so that swapped dimensions show.
TRIAL_IMAGES = 5
_IMAGE_OF_CAPTION = (4, 0, 0, 3, 1, 2, 4)
_CAPTION_LENGTHS = (4, 1, 3, 4, 2, 4, 3)
# Rounding differs between a step and a parallel pass. A real fault, such as a missing causal mask, is far larger.
_LOGIT_TOLERANCE = 1e-3

# These files only pass a call on, so their lines would be noise in a captioner's traceback.
_FILES_LEFT_OUT_OF_TRACEBACKS = (
    "learner/policies/checks.py",
    "learner/user_captioner.py",
    "common/user_source.py",
    "torch/nn/modules/module.py",
    "/contextlib.py",
)


class CaptionerCodeError(CapcriticError):
    """A user's captioner raised an exception, or broke a rule of `Captioner`."""


@contextmanager
def attribute_errors_to(name: str, activity: str) -> Iterator[None]:
    """Turns an unexpected exception into an error with the captioner's name and its own part of the traceback."""
    try:
        yield
    except CapcriticError:
        raise
    except (Exception, SystemExit) as error:
        frames = []
        for frame in traceback.extract_tb(error.__traceback__):
            if not Path(frame.filename).as_posix().endswith(_FILES_LEFT_OUT_OF_TRACEBACKS):
                frames.append(frame)
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        raise CaptionerCodeError(f"The captioner {name} failed in {activity}:\n{''.join(lines).rstrip()}") from None


def check_captioner(model: Captioner, name: str, features: Features) -> None:
    """Raises `CaptionerCodeError` if the model breaks a rule of `Captioner`. It leaves the model in eval mode.

    `features` are those of `TRIAL_IMAGES` images.
    """
    trial = _Trial(model, name, features)
    with torch.no_grad():
        trial.check_methods_agree()
    trial.check_gradients()


def have_same_logits(first: Captioner, second: Captioner, name: str, features: Features) -> bool:
    """Returns whether two captioners with the same vocabulary predict the same for the trial's captions."""
    with torch.no_grad():
        first_logits = _Trial(first, name, features).logits_from_steps()
        second_logits = _Trial(second, name, features).logits_from_steps()
    return _are_close(first_logits, second_logits)


class _Trial:
    """Calls a captioner's methods on a few random captions, and checks what each call returns."""

    def __init__(self, model: Captioner, name: str, features: Features) -> None:
        self._model = model.eval()
        self._name = name
        self._features = features
        self._rows = torch.tensor(_IMAGE_OF_CAPTION)

        lengths = torch.tensor(_CAPTION_LENGTHS).clamp(max=min(max(_CAPTION_LENGTHS), model.max_caption_tokens))
        self._mask = torch.arange(int(lengths.max())) < lengths[:, None]
        generator = torch.Generator().manual_seed(0)
        words = torch.randint(END + 1, len(model.vocabulary), self._mask.shape, generator=generator)
        self._inputs = words.masked_fill(~self._mask, END)
        self._inputs[:, 0] = END

    def check_methods_agree(self) -> None:
        """Raises unless `step` always gives the same logits, in any order of the rows, and `forward` agrees."""
        expected = self.logits_from_steps()
        if not _are_close(self.logits_from_steps(), expected):
            raise self._error(
                "`encode` and `step` give different logits each time, even in eval mode. Use nn.Dropout, which eval "
                "mode turns off, and keep all that changes between tokens in the state."
            )
        if not _are_close(self.logits_from_steps(reorder=True), expected):
            raise self._error(
                "`step` gives other logits when the rows of its state are reordered, as beam search does. "
                "Keep all that depends on the image or on earlier tokens in the state, "
                "and keep the rows independent of each other."
            )

        teacher_forced = self._logits_from_forward()
        if not _are_close(teacher_forced, expected):
            difference = (teacher_forced - expected).abs().max()
            raise self._error(
                "`forward` and `step` must give the same logits in eval mode, "
                f"but they differ by up to {difference:.3g}. "
                "Check that `forward` lets no position see a later one, or remove it to get the default."
            )

    def check_gradients(self) -> None:
        """Raises unless the logits of both `step` and `forward` can be differentiated."""
        logits_by_method = {"forward": self._logits_from_forward}
        if not self._model.parallel_forward:
            logits_by_method = {"step": self.logits_from_steps} | logits_by_method

        for method, compute_logits in logits_by_method.items():
            with torch.enable_grad():
                logits = compute_logits()
                if not logits.requires_grad:
                    raise self._error(f"the logits from `{method}` have no gradient, so there is nothing to train.")
                with attribute_errors_to(self._name, f"the backward pass through `{method}`"):
                    logits.sum().backward()
        self._model.zero_grad()

    def logits_from_steps(self, reorder: bool = False) -> Tensor:
        """Returns what `forward` should, by calling `step`. With `reorder`, the rows move before every step."""
        state = self._initial_state()
        order = torch.arange(len(self._rows))
        rotation = order.roll(1)

        logits_by_position = []
        for tokens in self._inputs.unbind(1):
            if reorder:
                state = self._select(state, rotation)
                order = order[rotation]
            logits, state = self._step(state, tokens[order])
            logits_by_position.append(logits[order.argsort()])
        return torch.stack(logits_by_position, dim=1)[self._mask]

    def _logits_from_forward(self) -> Tensor:
        state = self._initial_state()
        with attribute_errors_to(self._name, "`forward`"):
            logits = self._model(state, self._inputs, self._mask)
        self._check_logits("forward", logits, int(self._mask.sum()), "logits[mask], as [mask.sum(), len(vocabulary)]")
        return logits

    def _initial_state(self) -> State:
        """Returns the state before the first token, with one row for each of the trial's captions."""
        with attribute_errors_to(self._name, f"`encode`, whose features are {_describe(self._features)}"):
            state = self._model.encode(dict(self._features))
        self._check_state("encode", state, TRIAL_IMAGES)
        return self._select(state, self._rows)

    def _select(self, state: State, rows: Tensor) -> State:
        with attribute_errors_to(self._name, "`select`"):
            selected = self._model.select(state, rows)
        self._check_state("select", selected, len(rows))
        return selected

    def _step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        copies = {key: value.clone() for key, value in state.items() if isinstance(value, Tensor)}
        keys = set(state)
        with attribute_errors_to(self._name, "`step`"):
            result: Any = self._model.step(state, tokens)

        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._error(f"`step` must return a pair, (logits, state), but it returned {_describe(result)}.")
        logits, new_state = result
        self._check_logits("step", logits, len(tokens), "logits as [rows, len(vocabulary)]")
        self._check_state("step", new_state, len(tokens))

        if set(state) != keys or not all(torch.equal(state[key], copy) for key, copy in copies.items()):
            raise self._error(
                "`step` changed the state that it was given. Return a new dict, and change no tensor in place, because "
                "one state is decoded from several times."
            )
        return logits, new_state

    def _check_state(self, method: str, state: Any, rows: int) -> None:
        if not isinstance(state, dict) or not state:
            raise self._error(f"the state from `{method}` must be a dict of tensors, but it is {_describe(state)}.")

        entries = list(state.items())
        if type(self._model).select is not Captioner.select:
            entries = entries[:1]  # Only the first entry is ever read by anything but the model's own methods.
        for key, value in entries:
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                raise self._error(
                    f"every entry of the state from `{method}` must be a tensor whose first dimension is the batch. "
                    f"In a batch of {rows}, state[{key!r}] is {_describe(value)}."
                )

    def _check_logits(self, method: str, logits: Any, rows: int, layout: str) -> None:
        shape = [rows, len(self._model.vocabulary)]
        if not isinstance(logits, Tensor) or list(logits.shape) != shape:
            raise self._error(f"`{method}` must return {layout}, here {shape}, but it returned {_describe(logits)}.")
        if not logits.isfinite().all():
            raise self._error(f"`{method}` returned logits that are not finite. To rule a token out, give it -1e9.")

    def _error(self, fault: str) -> CaptionerCodeError:
        return CaptionerCodeError(f"In the captioner {self._name}, {fault}")


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE)


def _describe(value: Any) -> str:
    """Returns a few words about a value for an error message: its type, and the shapes of any tensors."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, dict):
        entries = [f"{key!r}: {_describe(entry)}" for key, entry in value.items()]
        return "{" + ", ".join(entries) + "}"
    return f"of type {type(value).__name__}"
