import os
import signal

import psutil
import pytest
from runs import CAPCRITIC, outcome, record, start, train, train_arguments, wait_for_step

from capcritic.common.errors import SettingError

EVERY_STEP = "checkpoint.every_seconds=0"


def stop_at(arguments, run, stage, step, how):
    """Signal the command once it has logged that step. Gives its exit status and output; it leaves no process."""
    with start(CAPCRITIC + arguments) as process:
        try:
            wait_for_step(process, run, stage, step)
            children = psutil.Process(process.pid).children(recursive=True)
            # A terminal sends Ctrl-C to the whole group. The others reach the command alone.
            (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert [child.cmdline() for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert record(run)["results"] is None, "the run ended before the signal"
    return process.returncode, output


def test_kill_9_in_each_stage_changes_nothing(scenes, finished_run, tmp_path, capsys):
    run = tmp_path / "run"
    stop_at(train_arguments(scenes, run, EVERY_STEP), run, "xe", 17, signal.SIGKILL)
    _, output = stop_at(train_arguments(scenes, run, EVERY_STEP, rewards="ray"), run, "rl", 12, signal.SIGKILL)
    assert "Resuming XE from step" in output

    with pytest.raises(SettingError, match=r"(?s)an unfinished run.*rl\.gamma: 1\.0 -> 0\.5"):
        train(scenes, run, EVERY_STEP, "rl.gamma=0.5")
    train(scenes, run, EVERY_STEP)
    printed = capsys.readouterr().err
    assert "Resuming RL from step" in printed
    assert "Going on with rewards inline; this run last had ray" in printed
    assert outcome(run) == outcome(finished_run)


@pytest.mark.system
def test_a_reward_actor_that_is_killed_in_mid_run_changes_nothing(scenes, finished_run, tmp_path):
    with start(CAPCRITIC + train_arguments(scenes, tmp_path / "run", rewards="ray")) as process:
        wait_for_step(process, tmp_path / "run", "rl", 2)
        children = psutil.Process(process.pid).children(recursive=True)
        (actor,) = (each for each in children if "".join(each.cmdline()).startswith("ray::RewardActor"))
        actor.kill()
        assert record(tmp_path / "run")["results"] is None, "the run ended before the kill"
        output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    assert outcome(tmp_path / "run") == outcome(finished_run)


@pytest.mark.system
def test_ctrl_c_and_sigterm_save_the_step_and_change_nothing(scenes, finished_run, tmp_path, capsys):
    run = tmp_path / "run"
    for stage, how, rewards in [("xe", signal.SIGTERM, "inline"), ("rl", signal.SIGINT, "ray")]:
        status, output = stop_at(train_arguments(scenes, run, rewards=rewards), run, stage, 5, how)
        assert (status, output.splitlines()[-1]) == (130, "Stopped. To resume, run the same command again.")
        assert "Traceback" not in output
    train(scenes, run)
    assert "Resuming RL from step" in capsys.readouterr().err
    assert outcome(run) == outcome(finished_run)
