import json
import shutil

import pytest
from PIL import Image
from pycocotools.coco import COCO
from runs import invoke

import capcritic


@pytest.fixture
def predictions(finished_run):
    rows = json.loads((finished_run / "predictions" / "test-rl.json").read_text())
    return {row["image_id"]: row["caption"] for row in rows}


@pytest.fixture
def model(finished_run, tmp_path):
    """Away from its run."""
    return shutil.copytree(finished_run / "models" / "rl", tmp_path / "moved")


def test_a_moved_model_gives_the_captions_of_training(model, scenes, predictions):
    assert {path.suffix for path in model.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    captioner, paths = capcritic.load_captioner(str(model), device="cpu"), [*map(scenes.with_name, predictions)]
    expected = list(predictions.values())
    assert captioner.caption(paths) == expected
    assert captioner.caption(str(paths[0])) == captioner.caption(Image.open(paths[0]).convert("RGBA")) == expected[0]
    assert captioner.caption([]) == []
    with pytest.raises(capcritic.CapcriticError, match="beam must be"):
        captioner.caption(paths, beam=0)


def test_json_for_a_folder(model, scenes, predictions, capsys):
    invoke("caption", model, scenes.parent, "--json", "--device=cpu")
    captions = {row["image_id"]: row["caption"] for row in json.loads(capsys.readouterr().out)}
    assert len(captions) == 60
    assert predictions.items() <= captions.items()


def test_beam_changes_the_search(finished_run, scenes):
    captioner, paths = capcritic.load_captioner(finished_run / "models" / "xe"), sorted(scenes.parent.glob("*.png"))
    assert captioner.caption(paths, beam=1) != captioner.caption(paths, beam=20)


def test_an_unreadable_photo_is_named_and_the_others_are_captioned(finished_run, scenes, capsys):
    photo = scenes.with_name("scene-0000.png")
    with pytest.raises(capcritic.CapcriticError, match="1 of 2 images could not be read"):
        invoke("caption", finished_run, scenes, photo, "--beam=2")
    printed = capsys.readouterr()
    assert printed.out == f"{photo}\t{capcritic.load_captioner(finished_run).caption(photo, beam=2)}\n"
    assert f"{scenes}: not an image" in printed.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.json", '{"format_version": 99}', "format version 99"),
        ("model.json", "{", r"model\.json is damaged"),
        ("captioner.safetensors", "", r"captioner\.safetensors is damaged"),
        ("encoder/model.safetensors", "", r"encoder/model\.safetensors is damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_an_error(model, name, content, message):
    (model / name).write_text(content)
    with pytest.raises(capcritic.CapcriticError, match=message):
        capcritic.load_captioner(model)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("captioner.safetensors", r"Cannot load .*captioner\.safetensors"),
        ("encoder/model.safetensors", "Cannot use .*encoder"),
    ],
)
def test_an_emptied_file_is_named_in_a_model_that_has_no_digests(model, name, message):
    card = json.loads((model / "model.json").read_text())
    del card["digests"]
    (model / "model.json").write_text(json.dumps(card))
    (model / name).write_text("")
    with pytest.raises(capcritic.CapcriticError, match=message):
        capcritic.load_captioner(model)


def test_json_has_cocos_own_ids_and_is_a_submission(finished_run, scenes, tmp_path, capsys):
    names = {"COCO_val2014_000000391895.png": 391895, "000000000139.png": 139, "20240101.png": "20240101.png"}
    for name in names:
        shutil.copy(scenes.parent / "scene-0000.png", tmp_path / name)
    invoke("caption", finished_run, *(tmp_path / name for name in names), "--json")
    rows = json.loads(capsys.readouterr().out)
    assert [row["image_id"] for row in rows] == list(names.values())
    coco = COCO()
    coco.dataset = {"info": {}, "images": [{"id": 139}, {"id": 391895}]}
    coco.createIndex()
    assert sorted(coco.loadRes(rows[:2]).getImgIds()) == [139, 391895]
