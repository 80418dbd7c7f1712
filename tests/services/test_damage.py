"""What a run stored is checked before it is used."""

import json
import shutil

import pytest
from runs import outcome, train
from tiny_chat import save_chat_model

import capcritic
from capcritic.common.errors import StorageError
from capcritic.learner.training.checkpoints import CheckpointStore

OFTEN = ("checkpoint.every_seconds=0", "xe.epochs=1", "rl.steps=8")


def zero_4_kib(path, share):
    content = bytearray(path.read_bytes())
    start = int(share * (len(content) - 4096))
    content[start : start + 4096] = bytes(4096)
    assert content != path.read_bytes()
    path.write_bytes(content)


@pytest.fixture(scope="module")
def runs(scenes, tmp_path_factory):
    """A run that was stopped with two checkpoints of RL, and the same run unbroken."""
    folder = tmp_path_factory.mktemp("runs")
    save = CheckpointStore.save

    def save_and_stop(checkpoints, checkpoint):
        save(checkpoints, checkpoint)
        if checkpoints._stage == "rl" and checkpoint.progress.step == 5:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointStore, "save", save_and_stop)
        train(scenes, folder / "stopped", *OFTEN)
    train(scenes, folder / "unbroken", *OFTEN)
    return folder


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(scenes, runs, tmp_path, capsys, share):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    zero_4_kib(run / "checkpoints" / "rl-000000005.safetensors", share)
    train(scenes, run, *OFTEN)
    said = capsys.readouterr().err
    assert "rl-000000005.safetensors is damaged" in said and "Resuming RL from step 4" in said
    (run / "checkpoints" / "rl-000000005.damaged").unlink()
    assert outcome(run) == outcome(runs / "unbroken")


def test_with_no_whole_checkpoint_nothing_is_trained_or_moved(scenes, runs, tmp_path):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    checkpoints = sorted(run.glob("checkpoints/rl-*"))
    for path in checkpoints:
        zero_4_kib(path, 0.5)
    with pytest.raises(StorageError, match="No earlier checkpoint is whole"):
        train(scenes, run, *OFTEN)
    assert sorted(run.glob("checkpoints/rl-*")) == checkpoints


@pytest.mark.parametrize("file", ["captioner.safetensors", "encoder/model.safetensors"])
def test_a_damaged_model_neither_captions_nor_trains(scenes, runs, tmp_path, file):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    zero_4_kib(run / "models" / "xe" / file, 1)
    for use in (lambda: capcritic.load_captioner(run / "models" / "xe"), lambda: train(scenes, run, *OFTEN)):
        with pytest.raises(StorageError, match=f"{file} is damaged"):
            use()


def test_a_damaged_adapter_is_refused_unless_the_change_is_meant(scenes, tmp_path):
    model = save_chat_model(tmp_path / "chat", "llava")
    settings = ("xe.epochs=0.1", "rl.steps=0", "decoding.max_length=4", "report.rewards=[]")
    train(scenes, tmp_path / "run", f"--model={model}", *settings, recipe=None)
    folder = tmp_path / "run" / "models" / "xe"
    zero_4_kib(folder / "adapter_model.safetensors", 1)
    with pytest.raises(StorageError, match=r"adapter_model\.safetensors is damaged.*remove 'digests'"):
        capcritic.load_captioner(folder)
    card = json.loads((folder / "model.json").read_text())
    del card["digests"]
    (folder / "model.json").write_text(json.dumps(card))
    assert capcritic.load_captioner(folder).caption(scenes.parent / "scene-0000.png")
