"""`train` on separate files, other languages and precomputed features."""

import base64
import json

import h5py
import numpy as np
import pytest
from runs import invoke, metrics, outcome, record, train

import capcritic
from capcritic.common.errors import DataError
from capcritic.common.readers.examples import read_examples

SHORT = ("xe.epochs=1", "rl.steps=3", "model.standardize=true")
SIZE, MOST = 6, 5


@pytest.fixture(scope="module")
def regions(scenes):
    rng = np.random.default_rng(0)
    return {each.path.stem: rng.random((rng.integers(2, MOST + 1), SIZE), np.float32) for each in read_examples(scenes)}


@pytest.fixture(scope="module")
def captions(scenes, tmp_path_factory):
    """Away from the photos."""
    path = tmp_path_factory.mktemp("captions") / "captions.jsonl"
    path.write_bytes(scenes.read_bytes())
    return path


def padded(rows, value=0):
    return np.pad(rows, [(0, MOST - len(rows)), (0, 0)], constant_values=value)


def save_features(regions, folder, form):
    folder.mkdir()
    with h5py.File(folder / "all.h5", "w") as file:
        for name, rows in regions.items():
            if form == "npy":
                np.save(folder / f"{name}.png.npy", rows)
            elif form == "padded npz":
                np.savez_compressed(folder / name, feat=padded(rows).astype(np.float64), boxes=rows[:, :4])
            elif form == "hdf5":
                file[f"{name}_features"], file[f"{name}_boxes"] = rows, rows[:, :4]
            elif form == "tsv":
                cells = [
                    name,
                    640,
                    480,
                    len(rows),
                    *(base64.b64encode(each) for each in (padded(rows)[:, :4].copy(), padded(rows, 9))),
                ]
                with (folder / f"features.tsv.{len(rows) % 2}").open("a") as part:
                    part.write("\t".join(map(str, cells)) + "\r\n")
        if form == "hdf5 table":
            file["features"] = np.stack([padded(rows, 9) for rows in regions.values()])
            file["image_ids"], file["num_boxes"] = list(regions), [*map(len, regions.values())]
    return folder


@pytest.fixture(scope="module")
def feature_run(captions, regions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    train(captions, folder / "run", *SHORT, f"--features={save_features(regions, folder / 'features', 'npy')}")
    return folder


@pytest.mark.parametrize("form", ["padded npz", "hdf5", "hdf5 table", "tsv"])
def test_every_format_and_padding_trains_the_same_model(captions, regions, feature_run, tmp_path, form):
    train(captions, tmp_path / "run", *SHORT, f"--features={save_features(regions, tmp_path / 'features', form)}")
    assert outcome(tmp_path / "run") == outcome(feature_run / "run")
    assert record(tmp_path / "run")["inputs"] == record(feature_run / "run")["inputs"]


def test_a_model_of_features_captions_features(feature_run, regions, scenes, capsys):
    captioner = capcritic.load_captioner(feature_run / "run" / "models" / "rl")
    rows = json.loads((feature_run / "run" / "predictions" / "val-rl.json").read_text())
    for row in rows:  # Alone, so without the padding that its batch gave it.
        assert captioner.caption(padded(regions[row["image_id"].removesuffix(".png")])) == row["caption"]
    invoke("caption", feature_run / "run", feature_run / "features")
    assert len(capsys.readouterr().out.splitlines()) == len(regions)
    with pytest.raises(DataError, match="trained on precomputed features"):
        captioner.caption(scenes.parent / "scene-0000.png")
    with pytest.raises(DataError, match="size 7, but the model takes 6"):
        captioner.caption(np.ones((2, 7)))
    with pytest.raises(DataError, match="trained on --features of size 6, and cannot go on with photos"):
        train(scenes, feature_run / "other", f"--from={feature_run / 'run'}")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((3, SIZE + 1)), "scene-0007.png has 7"),
        (np.full((3, SIZE), np.nan), "scene-0007.png.npy: the features are not all finite"),
        (np.array([{"code": "to run"}]), "scene-0007.png.npy: .*pickles are never opened"),
        (None, "no features for image scene-0007.png"),
    ],
)
def test_wrong_features_are_named_before_training(captions, regions, tmp_path, array, message):
    path = save_features(regions, tmp_path / "features", "npy") / "scene-0007.png.npy"
    path.unlink() if array is None else np.save(path, array)
    with pytest.raises(DataError, match=message):
        train(captions, tmp_path / "run", f"--features={path.parent}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("form", ["parquet", "save_to_disk"])
def test_embedded_photos_train_as_the_same_files_do(scenes, finished_run, tmp_path, form):
    datasets, examples = pytest.importorskip("datasets"), read_examples(scenes)
    photos = [{"bytes": each.path.read_bytes(), "path": each.path.name} for each in examples]
    data = datasets.Dataset.from_dict({"jpg": photos, "sentences": [each.captions for each in examples]})
    data = data.cast_column("jpg", datasets.Image())
    if form == "parquet":
        data.to_parquet(tmp_path / "data")
    else:
        data.save_to_disk(tmp_path / "data", num_shards=3)
    train(tmp_path / "data", tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(finished_run)
    assert "data:image" in (tmp_path / "run" / "report.html").read_text()


def test_cocos_separate_files_in_chinese_with_mixed_rewards(scenes, tmp_path, capsys):
    examples, files = read_examples(scenes), {}
    for split, members in {"train": examples[:50], "val": examples[50:]}.items():
        images = [{"id": n, "file_name": each.path.name} for n, each in enumerate(members)]
        texts = ["一个红色的圆形。", "两个蓝色的三角形。"]
        annotations = [
            {"id": n, "image_id": n, "caption": texts["red" in each.captions[0]]} for n, each in enumerate(members)
        ]
        files[split] = tmp_path / f"captions_{split}2017.json"
        files[split].write_text(json.dumps({"images": images, "annotations": annotations}))
    given = (f"--val={files['val']}", f"--images={scenes.parent}")
    with pytest.raises(DataError, match="--images DIR"):
        train(files["train"], tmp_path / "run", given[0])
    with pytest.raises(DataError, match=r"10 image\(s\) of .* are in another split too"):
        train(files["train"], tmp_path / "run", *given, f"--test={files['val']}")

    rewards = "rl.rewards={chrf=1, bleu_4=0.5, rouge_l=0.25}"
    train(files["train"], tmp_path / "run", *given, "xe.epochs=8", "rl.steps=2", rewards)
    said = capsys.readouterr().err
    assert "Images: 50 train, 10 val, 0 test." in said and "so model.tokenizer is unicode" in said
    train(files["train"], tmp_path / "run", *given, "xe.epochs=8", "rl.steps=2", rewards)
    assert "is finished" in capsys.readouterr().err
    step = next(each for each in metrics(tmp_path / "run") if "reward" in each)
    assert step["reward"] == pytest.approx(step["reward_chrf"] + step["reward_bleu_4"] / 2 + step["reward_rouge_l"] / 4)
    predictions = tmp_path / "run" / "predictions" / "val-rl.json"
    assert json.loads(predictions.read_text())[0]["caption"] + "。" in texts
    with pytest.warns(capcritic.CapcriticWarning):
        scores = capcritic.evaluate(predictions, files["val"]).scores
    assert scores["CIDEr"] == pytest.approx(record(tmp_path / "run")["results"]["rl"]["val"]["cider"])
