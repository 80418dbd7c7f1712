"""The training loop of both stages: update, log, validate, checkpoint."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from threading import Event

import torch
from torch import Tensor, nn

from capcritic.common.console import progress, say
from capcritic.common.errors import DivergedError, RewardError, SettingError
from capcritic.learner.objectives import Objective
from capcritic.learner.policies.large_captioner import LargeCaptioner
from capcritic.learner.randomness import derive_seed
from capcritic.learner.settings import CIDER_ONLY_WEIGHTS, CheckpointSettings, StageSettings
from capcritic.learner.training.checkpoints import Checkpoint, CheckpointStore, Progress
from capcritic.learner.training.interrupts import deferred_interrupts
from capcritic.learner.training.learner_group import SINGLE_LEARNER, LearnerGroup
from capcritic.learner.training.reward_hacking import reward_hacking_warning
from capcritic.learner.training.run_log import LogEntry, Observer, RunLog

# By default a stage validates after each epoch, but no more often than this: a small data set's epoch can be one step.
_MAX_DEFAULT_VALIDATIONS = 50
_MIN_MEMORY_SHARE = 1 / 8


@dataclass(frozen=True)
class Stage:
    """All that differs between the XE and RL stages."""

    objective: Objective
    settings: StageSettings
    trained: Sequence[tuple[nn.Module, float]]
    """The modules that are updated, each with its learning rate."""
    validate: Callable[[], dict[str, float]]
    """A function that returns the validation scores of the current weights."""
    on_best: Callable[[float | None, float], None]
    """A callback for when the modules hold the best weights so far. It gets their CIDEr, if any, and weighted score."""
    start_cider: float | None = None
    """The validation CIDEr of the trained model that the stage starts from."""
    validation_images: int = 1000
    """The size of the validation split, which says how noisy its scores are."""
    selection_weights: Mapping[str, float] = field(default_factory=CIDER_ONLY_WEIGHTS.copy)
    """The weight of each validation score. The best model is the one with the highest weighted sum."""


def weighted_score(scores: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Returns the weighted sum of those `scores` that have a weight."""
    return sum(weight * scores[name] for name, weight in weights.items())


class Trainer:
    """Runs one stage to its end. Of several learners, only rank 0 writes files or calls `on_best` and `observers`."""

    def __init__(
        self,
        stage: Stage,
        run: Path,
        checkpointing: CheckpointSettings,
        seed: int,
        learners: LearnerGroup = SINGLE_LEARNER,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._stage = stage
        self._name = stage.objective.name
        self._seed = seed
        self._learners = learners

        self._modules = nn.ModuleList(module for module, _ in stage.trained)
        parameters = self._modules.named_parameters(remove_duplicate=False)
        self._frozen_names = {name for name, weight in parameters if not weight.requires_grad}
        self._optimizer = _build_optimizer(stage)

        self._checkpoints = CheckpointStore(run / "checkpoints", self._name, checkpointing.keep)
        self._seconds_between_checkpoints = checkpointing.every_seconds
        self._last_checkpoint_time = time.monotonic()
        self._log = RunLog(run, observers)
        self._unlogged_metrics: dict[str, list[float]] = defaultdict(list)
        self._progress = Progress()
        self._best_weights: dict[str, Tensor] = {}

    def run(self) -> Progress:
        """Trains on from the newest checkpoint, and leaves the best weights in the modules."""
        self._resume()
        self._learners.register(self._modules)
        total_steps = self._stage.objective.total_steps
        with (
            deferred_interrupts() as interrupted,
            progress(self._name.upper(), total_steps, self._progress.step) as advance_bar,
            self._save_if_rewards_fail(),
        ):
            if self._progress.owes_validation:
                self._validate()
                self._save_checkpoint()
            while not self._is_finished():
                self._train_step(advance_bar)
                self._checkpoint_or_stop(interrupted)

        if self._progress.step < total_steps:
            patience = self._stage.settings.patience
            say(f"{self._name.upper()} stops early, since {patience} validations have brought no new best.")
        self._learners.run_on_rank_zero(lambda: self._checkpoints.prune(keep=1))
        self._load_weights(self._best_weights)
        # The best model is saved again, since a run that was killed may have saved one from beyond its last checkpoint.
        self._notify_best()
        return self._progress

    def _train_step(self, advance_bar: Callable[[int, str], None]) -> None:
        """Makes one update, and then logs and validates if they are due."""
        objective = self._stage.objective
        metrics = self._update()
        for name, value in metrics.items():
            self._unlogged_metrics[name].append(value)
        advance_bar(1, f"{objective.progress_metric} {metrics[objective.progress_metric]:.3f}")

        step = self._progress.step
        validation_is_due = step % self._validation_interval() == 0 or step == objective.total_steps
        if validation_is_due or step % self._stage.settings.log_every == 0:
            self._log_training_metrics()
        if validation_is_due:
            self._validate()

    def _checkpoint_or_stop(self, interrupted: Event) -> None:
        """Saves a checkpoint if one is due. If a stop was requested, saves one and raises `KeyboardInterrupt`."""

        def decide() -> tuple[bool, bool]:
            must_stop = interrupted.is_set() or self._learners.stop_requested()
            is_due = time.monotonic() - self._last_checkpoint_time >= self._seconds_between_checkpoints
            return must_stop, is_due

        # Rank 0 decides for all, since the learners' clocks and signals differ.
        must_stop, checkpoint_is_due = self._learners.run_on_rank_zero(decide)
        if must_stop or checkpoint_is_due or self._is_finished():
            self._save_checkpoint()
        if must_stop:
            raise KeyboardInterrupt

    @contextmanager
    def _save_if_rewards_fail(self) -> Iterator[None]:
        try:
            yield
        except RewardError:
            self._save_checkpoint()  # The weights are still those of the last complete step.
            step = self._progress.step
            say(f"The rewards are unavailable. Step {step:,} is saved, and the same command goes on from it.")
            raise

    def _validation_interval(self) -> int:
        objective = self._stage.objective
        default = max(objective.steps_per_epoch, math.ceil(objective.total_steps / _MAX_DEFAULT_VALIDATIONS))
        return self._stage.settings.validate_every or default

    def _is_finished(self) -> bool:
        patience = self._stage.settings.patience
        if patience is not None and self._progress.validations_since_best >= patience:
            return True
        return self._progress.step >= self._stage.objective.total_steps

    def _update(self) -> dict[str, float]:
        """Takes one optimizer step, and returns its metrics."""
        started = time.perf_counter()
        step = self._progress.step
        objective = self._stage.objective
        settings = self._stage.settings

        lr_factor = settings.lr_factor(step, objective.total_steps)
        for group, (_, base_lr) in zip(self._optimizer.param_groups, self._stage.trained, strict=True):
            group["lr"] = base_lr * lr_factor

        metrics = self._backward(step)
        loss = metrics["loss"]
        grad_norm = nn.utils.clip_grad_norm_(self._modules.parameters(), settings.clip_norm).item()
        if not math.isfinite(loss + grad_norm):
            raise self._divergence_error(f"The loss is {loss} and its gradient's norm {grad_norm} at step {step + 1:,}")
        self._optimizer.step()
        self._progress.step += 1

        seconds = time.perf_counter() - started
        return metrics | {"grad_norm": grad_norm, "lr": settings.lr * lr_factor, "step_seconds": seconds}

    def _backward(self, step: int) -> dict[str, float]:
        """Computes a step's gradient. If a large model runs out of memory, it tries again in smaller parts."""
        while True:
            torch.manual_seed(derive_seed(self._seed, self._name, step))
            self._optimizer.zero_grad()
            try:
                return self._stage.objective.backward(step)
            except torch.OutOfMemoryError as error:
                if not self._shrink_parts():
                    remedy = f"more {self._name}.micro_batches"
                    message = f"The device ran out of memory at step {step + 1:,}. Try {remedy}. {error}"
                    raise SettingError(message) from error
                say(f"The device ran out of memory at step {step + 1:,}, so the batches are split into smaller parts.")

    def _shrink_parts(self) -> bool:
        """Halves the memory that a large model's parts may take. Returns False if that is not possible."""
        model = self._modules[0]
        if self._learners.size > 1:  # One of several learners cannot repeat a step alone.
            return False
        if not isinstance(model, LargeCaptioner) or model.memory_share <= _MIN_MEMORY_SHARE:
            return False
        model.memory_share /= 2
        return True

    def _log_training_metrics(self) -> None:
        """Logs the mean of each metric over the steps since the last record, and a few of the last step's samples."""
        # Not every step has every metric. One whose photos all lack captions has no reward that needs references.
        means = {name: fmean(values) for name, values in self._unlogged_metrics.items()}
        self._unlogged_metrics.clear()
        self._log_entry(LogEntry(self._name, self._progress.step, means, self._stage.objective.latest_samples()))

    def _log_entry(self, entry: LogEntry) -> None:
        self._learners.run_on_rank_zero(lambda: self._log.write(entry))

    def _validate(self) -> None:
        """Scores the current weights on the validation split, and keeps them if they are the best so far."""
        self._require_finite_weights()
        started = time.perf_counter()
        # If the rewards fail, this flag goes into the checkpoint that is then saved.
        self._progress.owes_validation = True
        scores = self._stage.validate()
        self._progress.owes_validation = False

        record = {f"val_{name}": value for name, value in scores.items()}
        record["validation_seconds"] = time.perf_counter() - started
        self._log_entry(LogEntry(self._name, self._progress.step, record))

        score = weighted_score(scores, self._stage.selection_weights)
        is_best = self._progress.best_score is None or score > self._progress.best_score
        self._print_validation(scores, score, is_best)
        if not is_best:
            self._progress.validations_since_best += 1
            return

        self._progress.best_step = self._progress.step
        self._progress.best_cider = scores.get("cider")
        self._progress.best_score = score
        self._progress.validations_since_best = 0
        self._best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in self._trained_weights().items()}
        self._notify_best()

    def _print_validation(self, scores: dict[str, float], score: float, is_best: bool) -> None:
        stage = self._stage
        figures = []
        if "cider" in scores:
            figures.append(f"CIDEr {scores['cider']:.3f}")
        if stage.selection_weights != CIDER_ONLY_WEIGHTS:
            figures.append(f"reward {score:.3f}")
        if scores.get("cut_off"):
            figures.append(f"{scores['cut_off']:.0%} cut off at the length limit")
        best_note = " (best of this stage)" if is_best else ""
        say(f"{self._name.upper()} step {self._progress.step:,}: validation {', '.join(figures)}{best_note}")

        warning = reward_hacking_warning(self._log.records(self._name), stage.start_cider, stage.validation_images)
        if warning:
            say(f"Warning: {warning}")

    def _notify_best(self) -> None:
        cider = self._progress.best_cider
        score = self._progress.best_score
        assert score is not None
        self._learners.run_on_rank_zero(lambda: self._stage.on_best(cider, score))

    def _trained_weights(self) -> dict[str, Tensor]:
        """Returns the state dict without the frozen parameters, which come from the model that the stage began with."""
        return {name: tensor for name, tensor in self._modules.state_dict().items() if name not in self._frozen_names}

    def _load_weights(self, trained_weights: Mapping[str, Tensor]) -> None:
        frozen = {name: tensor for name, tensor in self._modules.state_dict().items() if name in self._frozen_names}
        self._modules.load_state_dict(frozen | dict(trained_weights))

    def _save_checkpoint(self) -> None:
        self._require_finite_weights()
        checkpoint = Checkpoint(
            progress=self._progress,
            weights=self._trained_weights(),
            best_weights=self._best_weights,
            optimizer=self._optimizer.state_dict()["state"],
        )
        self._learners.run_on_rank_zero(lambda: self._checkpoints.save(checkpoint))
        self._last_checkpoint_time = time.monotonic()

    def _resume(self) -> None:
        """Loads the newest intact checkpoint, if there is one, and removes what was logged after it."""
        self._learners.run_on_rank_zero(self._checkpoints.set_aside_damaged)
        checkpoint = self._checkpoints.load_newest()
        if checkpoint is not None:
            self._progress = checkpoint.progress
            if self._progress.best_score is None:  # Earlier versions chose the best model by CIDEr alone.
                self._progress.best_score = self._progress.best_cider
            self._best_weights = checkpoint.best_weights
            self._load_weights(checkpoint.weights)
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": checkpoint.optimizer})
            say(f"Resuming {self._name.upper()} from step {self._progress.step:,}.")
        self._learners.run_on_rank_zero(lambda: self._log.rewind(self._name, self._progress.step))

    def _require_finite_weights(self) -> None:
        for weight in self._modules.parameters():
            if weight.requires_grad and not weight.isfinite().all():
                raise self._divergence_error(f"A weight is not finite after step {self._progress.step:,}")

    def _divergence_error(self, symptom: str) -> DivergedError:
        paths = self._checkpoints.paths()
        checkpoint_note = f"The last good checkpoint is {paths[-1]}." if paths else "No checkpoint had been written."
        return DivergedError(
            f"{symptom}, so {self._name.upper()} stopped. {checkpoint_note} Try a new run with a lower {self._name}.lr."
        )


def _build_optimizer(stage: Stage) -> torch.optim.Optimizer:
    groups = [{"params": module.parameters(), "lr": lr} for module, lr in stage.trained]
    if stage.settings.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, foreach=True)
    return torch.optim.Adam(groups, fused=True)
