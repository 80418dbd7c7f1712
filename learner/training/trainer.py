"""The training loop of both stages: update, log, validate, checkpoint."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from capcritic.common.console import progress, say
from capcritic.common.errors import DivergedError, RewardError, SettingError
from capcritic.learner.objectives import Objective
from capcritic.learner.randomness import derive_seed
from capcritic.learner.settings import BY_CIDER, CheckpointSettings, StageSettings
from capcritic.learner.training.checkpoints import Checkpoint, Checkpoints, Progress
from capcritic.learner.training.interrupts import deferred_interrupts
from capcritic.learner.training.reward_drift import drift_warning
from capcritic.learner.training.run_log import Observer, RunLog
from capcritic.learner.training.team import SINGLE_LEARNER, Team

# Unless a recipe asks for more. On a small data set, an epoch can be a single step.
_MOST_VALIDATIONS = 50


@dataclass(frozen=True)
class Stage:
    objective: Objective
    settings: StageSettings
    trained: Sequence[tuple[nn.Module, float]]
    """Each module that is updated, with its learning rate."""
    validate: Callable[[], dict[str, float]]
    """Scores the current weights."""
    on_best: Callable[[float | None, float], None]
    """Called with their CIDEr, if any, and their weighted score, while the modules hold the best weights so far."""
    start_cider: float | None = None
    """The validation score of the trained model that the stage starts from."""
    validation_images: int = 1000
    judged_by: Mapping[str, float] = field(default_factory=BY_CIDER.copy)
    """The weights of the validation scores whose highest sum is the best model."""


def weighted(scores: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return sum(weight * scores[name] for name, weight in weights.items())


class Trainer:
    def __init__(
        self,
        stage: Stage,
        run: Path,
        checkpointing: CheckpointSettings,
        seed: int,
        learners: Team = SINGLE_LEARNER,
        observer: Observer | None = None,
    ) -> None:
        """Of a learners, only the first learner writes, or calls `on_best` and `observer`."""
        self._stage, self._name, self._seed, self._learners = stage, stage.objective.name, seed, learners
        self._modules = nn.ModuleList(module for module, _ in stage.trained)
        weights = self._modules.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, weight in weights if not weight.requires_grad}
        groups = [{"params": module.parameters(), "lr": lr} for module, lr in stage.trained]
        rmsprop = stage.settings.optimizer == "rmsprop"
        self._optimizer = torch.optim.RMSprop(groups, foreach=True) if rmsprop else torch.optim.Adam(groups, fused=True)
        self._checkpoints = Checkpoints(run / "checkpoints", self._name, checkpointing.keep)
        self._seconds_between_checkpoints = checkpointing.every_seconds
        self._last_checkpoint = time.monotonic()
        self._log = RunLog(run, observer)
        self._unlogged: list[dict[str, float]] = []
        self._progress = Progress()
        self._best_weights: dict[str, Tensor] = {}

    def run(self) -> Progress:
        """Train on from the newest checkpoint, and leave the best weights in the modules."""
        self._resume()
        self._learners.register(self._modules)
        objective, settings = self._stage.objective, self._stage.settings
        usual_interval = max(objective.steps_per_epoch, math.ceil(objective.total_steps / _MOST_VALIDATIONS))
        validate_every = settings.validate_every or usual_interval
        with (
            deferred_interrupts() as interrupted,
            progress(self._name.upper(), objective.total_steps, self._progress.step) as advance,
            self._saving_if_rewards_fail(),
        ):
            stopping = False
            if self._progress.owes_validation:
                self._validate()
                self._save()
            while not self._finished() and not stopping:
                metrics = self._update()
                advance(1, f"{objective.progress_metric} {metrics[objective.progress_metric]:.3f}")
                step = self._progress.step
                validating = step % validate_every == 0 or step == objective.total_steps
                if validating or step % settings.log_every == 0:
                    self._write_log()
                if validating:
                    self._validate()
                stopping, due = self._learners.once(
                    lambda: (interrupted.is_set() or self._learners.stop_requested(), self._checkpoint_is_due())
                )
                if stopping or due or self._finished():
                    self._save()
            if stopping:
                raise KeyboardInterrupt
        if self._progress.step < objective.total_steps:
            say(f"{self._name.upper()} stops early, since {settings.patience} validations have brought no new best.")
        self._learners.once(lambda: self._checkpoints.prune(keep=1))
        self._restore(self._best_weights)
        # Once more, since a start that was killed may have saved a model from beyond its last checkpoint.
        self._keep_best()
        return self._progress

    @contextmanager
    def _saving_if_rewards_fail(self) -> Iterator[None]:
        try:
            yield
        except RewardError:
            self._save()  # The weights are those of the last whole step.
            say(f"No reward can be had. Step {self._progress.step:,} is saved, and the same command goes on from it.")
            raise

    def _keep_best(self) -> None:
        cider, score = self._progress.best_cider, self._progress.best_score
        assert score is not None
        self._learners.once(partial(self._stage.on_best, cider, score))

    def _checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._last_checkpoint >= self._seconds_between_checkpoints

    def _finished(self) -> bool:
        out_of_patience = self._progress.validations_since_best >= (self._stage.settings.patience or math.inf)
        return out_of_patience or self._progress.step >= self._stage.objective.total_steps

    def _update(self) -> dict[str, float]:
        started, step = time.perf_counter(), self._progress.step
        objective, settings = self._stage.objective, self._stage.settings
        torch.manual_seed(derive_seed(self._seed, self._name, step))
        factor = settings.lr_factor(step, objective.total_steps)
        for group, (_, lr) in zip(self._optimizer.param_groups, self._stage.trained, strict=True):
            group["lr"] = lr * factor

        self._optimizer.zero_grad()
        try:
            metrics = objective.backward(step)
        except torch.OutOfMemoryError as error:
            remedy = f"more {self._name}.micro_batches"
            raise SettingError(f"The device ran out of memory at step {step + 1:,}. Try {remedy}. {error}") from error
        norm = nn.utils.clip_grad_norm_(self._modules.parameters(), settings.clip_norm).item()
        if not math.isfinite(metrics["loss"] + norm):
            raise self._diverged(f"The loss is {metrics['loss']} and its gradient's norm {norm} at step {step + 1:,}")
        self._optimizer.step()
        self._progress.step += 1

        metrics |= {"grad_norm": norm, "lr": settings.lr * factor, "step_seconds": time.perf_counter() - started}
        self._unlogged.append(metrics)
        return metrics

    def _write_log(self) -> None:
        steps, self._unlogged = self._unlogged, []
        # A step whose photos all lack captions has none of the rewards that need references.
        names = dict.fromkeys(chain.from_iterable(steps))
        self._write({name: fmean(step[name] for step in steps if name in step) for name in names})

    def _write(self, metrics: dict[str, float]) -> None:
        self._learners.once(lambda: self._log.write(self._name, self._progress.step, metrics))

    def _validate(self) -> None:
        self._require_finite_weights()
        state = self._progress
        state.owes_validation = True
        started = time.perf_counter()
        scores, state.owes_validation = self._stage.validate(), False
        seconds = time.perf_counter() - started
        self._write({f"val_{name}": value for name, value in scores.items()} | {"validation_seconds": seconds})
        score = weighted(scores, self._stage.judged_by)
        improved = state.best_score is None or score > state.best_score
        shown = {"CIDEr": scores.get("cider"), "reward": None if self._stage.judged_by == BY_CIDER else score}
        figures = ", ".join(f"{title} {value:.3f}" for title, value in shown.items() if value is not None)
        if scores.get("cut_off"):
            figures += f", {scores['cut_off']:.0%} cut off at the length limit"
        say(f"{self._name.upper()} step {state.step:,}: validation {figures}{' (best)' if improved else ''}")
        if warning := drift_warning(
            self._log.records(self._name), self._stage.start_cider, self._stage.validation_images
        ):
            say(f"Warning: {warning}")
        if improved:
            state.best_step, state.validations_since_best = state.step, 0
            state.best_cider, state.best_score = scores.get("cider"), score
            self._best_weights = {name: each.to("cpu", copy=True) for name, each in self._weights().items()}
            self._keep_best()
        else:
            state.validations_since_best += 1

    def _weights(self) -> dict[str, Tensor]:
        """Those that training changes. The rest come from the model that the stage began with."""
        return {name: each for name, each in self._modules.state_dict().items() if name not in self._frozen}

    def _restore(self, weights: Mapping[str, Tensor]) -> None:
        frozen = {name: each for name, each in self._modules.state_dict().items() if name in self._frozen}
        self._modules.load_state_dict(frozen | dict(weights))

    def _save(self) -> None:
        self._require_finite_weights()
        optimizer = self._optimizer.state_dict()["state"]
        checkpoint = Checkpoint(self._progress, self._weights(), self._best_weights, optimizer)
        self._learners.once(lambda: self._checkpoints.save(checkpoint))
        self._last_checkpoint = time.monotonic()

    def _resume(self) -> None:
        self._learners.once(self._checkpoints.set_aside_damaged)
        if checkpoint := self._checkpoints.load_newest():
            self._progress, self._best_weights = checkpoint.progress, checkpoint.best_weights
            if self._progress.best_score is None:
                self._progress.best_score = self._progress.best_cider
            self._restore(checkpoint.weights)
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": checkpoint.optimizer})
            say(f"Resuming {self._name.upper()} from step {self._progress.step:,}.")
        self._learners.once(lambda: self._log.rewind(self._name, self._progress.step))

    def _require_finite_weights(self) -> None:
        if not all(weight.isfinite().all() for weight in self._modules.parameters() if weight.requires_grad):
            raise self._diverged(f"A weight is not finite after step {self._progress.step:,}")

    def _diverged(self, what: str) -> DivergedError:
        paths = self._checkpoints.paths()
        kept = f"The last good checkpoint is {paths[-1]}." if paths else "No checkpoint had been written."
        return DivergedError(
            f"{what}, so {self._name.upper()} stopped. {kept} Try a new run with a lower {self._name}.lr."
        )
