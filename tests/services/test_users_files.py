"""Nothing that capcritic did not write is deleted or overwritten."""

import shutil

import pytest
from runs import ROOT, contents, invoke

from capcritic.common.errors import StorageError
from capcritic.learner.saved_model import SavedModel

CASE = ROOT / "tests" / "cases" / "dataframes"


def put(folder, name, text="mine"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("name", ["sample/holiday.jpg", "sample/captions.jsonl", "sample"])
def test_a_users_sample_folder_stays(tmp_path, name):
    put(tmp_path, name)
    with pytest.raises(StorageError, match="is not a run"):
        invoke("train", "--out", tmp_path, "--rewards=inline", "--set=xe.epochs=0.1", "--set=rl.steps=0")
    assert contents(tmp_path) == {name: b"mine"}


def test_files_in_a_model_folder_outlive_the_next_model(finished_run, tmp_path):
    folder = shutil.copytree(finished_run / "models" / "rl", tmp_path / "rl")
    own = [put(folder, name) for name in ("README.md", "encoder/model.onnx", "notes/first.txt")]
    model = SavedModel.load(finished_run / "models" / "xe")
    model.save(folder)
    folder.rename(tmp_path / ".rl.previous")  # What a kill between the two renames leaves.
    model.save(folder)
    assert [path.read_text() for path in own] == ["mine"] * 3 and SavedModel.load(folder).card.stage == "xe"


def test_only_a_report_is_replaced_by_a_report(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs, page = (finished_run, shutil.copytree(finished_run, tmp_path / "other")), put(tmp_path, "report.html")
    with pytest.raises(StorageError, match="capcritic did not write it"):
        invoke("report", *runs)
    assert page.read_text() == "mine"
    page.unlink()
    invoke("report", runs[0], "--out", page)
    invoke("report", *runs)
    assert "2 runs" in page.read_text()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl"])
def test_only_scores_are_replaced_by_scores(tmp_path, suffix):
    predictions = '{"image_id": 1, "caption": "a dog"}' if "json" in suffix else '"image_id","caption"\n1,"a dog"'
    path = put(tmp_path, f"results.{suffix}", predictions)
    command = ("evaluate", CASE / "clean-predictions.json", CASE / "clean.json", "--per-image", path)
    with pytest.raises(StorageError, match="capcritic did not write it"):
        invoke(*command)
    assert path.read_text() == predictions
    path.write_text("")
    invoke(*command)
    invoke(*command, "--metrics=chrf")
    assert "chrF" in path.read_text()


def test_a_users_redis_settings_stay(tmp_path):
    put(tmp_path, "redis.conf", "port 7000\nrequirepass mine\n")
    with pytest.raises(StorageError, match=r"redis\.conf exists"):
        invoke("secrets", tmp_path)
    assert contents(tmp_path) == {"redis.conf": b"port 7000\nrequirepass mine\n"}
