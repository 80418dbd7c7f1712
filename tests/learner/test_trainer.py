import json
import math
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import contents, metrics

from capcritic.common.errors import DivergedError, RewardError, StorageError
from capcritic.common.files import temporary_path_for
from capcritic.learner.randomness import batch_rows
from capcritic.learner.settings import CheckpointSettings, XeSettings
from capcritic.learner.training.checkpoints import CheckpointStore
from capcritic.learner.training.trainer import Stage, Trainer


class Descent:
    """Pushes one weight down by the learning rate at each step. `events` are run at the steps that key them."""

    progress_metric, total_steps, steps_per_epoch = "loss", 10, 2
    latest_samples = list

    def __init__(self, run, events=(), scores=(1, 2, 3, 4, 5), every_seconds=0, name="xe", **settings):
        self.name = name
        self.module = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.module.weight)
        self.events, self.bests, remaining = dict(events), [], iter(scores)
        stage = Stage(
            self,
            XeSettings(lr=1, schedule="constant", log_every=1, **settings),
            [(self.module, 1)],
            validate=lambda: {"cider": next(remaining)},
            on_best=lambda cider, _: self.bests.append((cider, round(self.module.weight.item()))),
        )
        self.trainer = Trainer(stage, run, CheckpointSettings(every_seconds=every_seconds), seed=0)

    def backward(self, step):
        loss = self.module.weight.sum() * (self.events.get(step, lambda: 1)() or 1)
        loss.backward()
        return {"loss": loss.item()}


def steps_kept(run):
    return [int(path.stem.removeprefix("xe-")) for path in sorted((run / "checkpoints").iterdir())]


def fail():
    raise RewardError("no reward")


def test_the_best_weights_are_kept_and_patience_stops_the_stage(tmp_path):
    descent = Descent(tmp_path, scores=(1, 3, 2, 3, 9), patience=2)
    progress = descent.trainer.run()
    assert (progress.step, progress.best_step, progress.best_cider) == (8, 4, 3)
    assert descent.bests == [(1, -2), (3, -4), (3, -4)]
    assert steps_kept(tmp_path) == [8]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_loss_stops_with_the_last_good_checkpoint(tmp_path, poison):
    with pytest.raises(DivergedError, match=r"at step 6.*last good checkpoint is .*xe-000000005"):
        Descent(tmp_path, {5: lambda: poison}).trainer.run()
    assert steps_kept(tmp_path) == [4, 5]
    assert CheckpointStore(tmp_path / "checkpoints", "xe", 2).load_newest().weights["0.weight"] == pytest.approx(-5)


def test_a_failed_reward_saves_the_last_whole_step(tmp_path):
    with pytest.raises(RewardError):
        Descent(tmp_path, {3: fail}, every_seconds=1000).trainer.run()
    assert steps_kept(tmp_path) == [3]


def test_a_validation_without_rewards_is_saved_and_made_up_for(tmp_path):
    with pytest.raises(RewardError):
        Descent(tmp_path, scores=(score or fail() for score in (1, None)), every_seconds=1000).trainer.run()
    assert steps_kept(tmp_path) == [4]
    assert Descent(tmp_path, scores=(9, 3, 4, 5)).trainer.run().best_step == 4
    assert [each["step"] for each in metrics(tmp_path) if "val_cider" in each] == [2, 4, 6, 8, 10]


def test_a_signal_that_arrives_twice_still_saves_its_step(tmp_path):
    def interrupt():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        Descent(tmp_path, {2: interrupt}, every_seconds=1000).trainer.run()
    assert steps_kept(tmp_path) == [3]


def test_short_epochs_do_not_mean_constant_validation(tmp_path):
    descent = Descent(tmp_path, scores=range(1000), every_seconds=1000)
    descent.total_steps = 500
    descent.trainer.run()
    assert [each["step"] for each in metrics(tmp_path) if "val_cider" in each] == list(range(10, 501, 10))


def test_logs_are_not_replaced_under_a_reader_when_the_next_stage_starts(tmp_path):
    Descent(tmp_path).trainer.run()
    with (tmp_path / "metrics.jsonl").open("rb") as lines, next(tmp_path.glob("tensorboard/*")).open("rb") as events:
        lines.read(), events.read()
        descent = Descent(tmp_path, name="rl")
        descent.trainer.run()
        assert b'"rl"' in lines.read()
        assert b"rl/loss" in events.read()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_names_the_path_and_leaves_the_last_checkpoint(tmp_path):
    folder, before = tmp_path / "checkpoints", {}

    def fill_the_disk():
        before.update(contents(folder))
        temporary_path_for(folder / "xe-000000006.safetensors").symlink_to("/dev/full")

    with pytest.raises(StorageError, match=r"Cannot write .*xe-000000006\.safetensors: No space left"):
        Descent(tmp_path, {5: fill_the_disk}).trainer.run()
    assert contents(folder) == before
    assert steps_kept(tmp_path) == [4, 5]

    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"stage": "xe", "st')
    assert Descent(tmp_path).trainer.run().step == 10
    assert [each["step"] for each in metrics(tmp_path) if "loss" in each] == list(range(1, 11))


def test_a_damaged_checkpoint_is_named(tmp_path):
    Descent(tmp_path).trainer.run()
    (path,) = (tmp_path / "checkpoints").iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:-3])
    with pytest.raises(StorageError, match=f"{path.name} is damaged"):
        Descent(tmp_path).trainer.run()
    version = json.dumps('"format_version":4')[1:-1].encode()
    path.write_bytes(content.replace(version, version[:-1] + b"9"))
    with pytest.raises(StorageError, match="format version 9"):
        Descent(tmp_path).trainer.run()


def test_the_schedule_reaches_the_optimizer(tmp_path):
    descent = Descent(tmp_path, lr_drops=[(4, 0.5), (8, 2)])
    descent.trainer.run()
    assert descent.module.weight.item() == pytest.approx(-(4 * 1 + 4 * 0.5 + 2 * 2))


@given(st.integers(1, 30), st.integers(1, 70))
def test_batches_visit_every_example_once_an_epoch(count, batch_size):
    batches = [batch_rows(7, count, batch_size, step) for step in range(count)]
    assert {len(batch) for batch in batches} == {batch_size}
    assert (np.sort(np.concatenate(batches).reshape(-1, count)) == np.arange(count)).all()


def test_rmsprop_is_used_and_resumes_where_it_stopped(tmp_path):
    whole = Descent(tmp_path / "whole", optimizer="rmsprop")
    whole.trainer.run()
    # With a constant gradient, step t moves a weight by lr / sqrt(1 - 0.99^t).
    assert whole.module.weight.item() == pytest.approx(-sum((1 - 0.99**step) ** -0.5 for step in range(1, 11)))
    with pytest.raises(RewardError):
        Descent(tmp_path / "broken", {5: fail}, optimizer="rmsprop").trainer.run()
    resumed = Descent(tmp_path / "broken", scores=(3, 4, 5), optimizer="rmsprop")
    resumed.trainer.run()
    assert resumed.module.weight.item() == whole.module.weight.item()
