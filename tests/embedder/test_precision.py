"""int8 and float16 stay near float32, have their own fingerprints, and in int8 no row depends on its batch."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image
from runs import train
from tiny_text import save_text_encoder, sentences

import capcritic
from capcritic.common.errors import SettingError
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.judges import InferenceModel, PhotoTextModel
from capcritic.embedder.text.sentences import SentenceModel
from capcritic.learner.data.features import encode_without_gradient
from capcritic.learner.saved_model import SavedModel, find_model

TEXTS = sentences(random.Random(0), 200)
PHOTOS = [Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 60, 3), np.uint8)) for seed in range(3)]


@pytest.fixture(params=["bert", "roberta", "classifier", "two towers"])
def case(request, judges, tmp_path):
    if request.param == "classifier":
        return InferenceModel(name=judges["critic"]["classifier"]), [*pairwise(TEXTS)]
    if request.param == "two towers":
        return PhotoTextModel(name=judges["image_match"]["model"]), [*TEXTS[:20], *PHOTOS]
    return SentenceModel(encoder=str(save_text_encoder(tmp_path, request.param))), TEXTS


def test_less_precision_is_near_and_named_apart(case):
    model, inputs = case
    full, half, whole = (
        model.model_copy(update={"precision": each}).load("cpu") for each in ("float32", "float16", "int8")
    )
    assert len({full.fingerprint, half.fingerprint, whole.fingerprint}) == 3 and full.fingerprint == full.digest()
    expected, rows = full.encode(inputs), whole.encode(inputs)
    for found, most in ((half.encode(inputs), 0.01), (rows, 0.15)):
        assert 1e-5 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < most

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert np.concatenate([whole.encode([each]) for each in inputs]) == pytest.approx(rows, abs=1e-5)
    finally:
        torch.set_num_threads(threads)


def test_a_rewards_precision_reaches_each_of_its_models(judges):
    def scores(precision):
        tables = {name: table | {"precision": precision} for name, table in judges.items()}
        scorer = capcritic.Scorer(rewards=dict.fromkeys(judges, 1), **tables)
        return scorer.details(TEXTS[:3], references=[TEXTS[3:6]] * 3, images=PHOTOS).components

    full, whole = scores("float32"), scores("int8")
    assert all(whole[name] != full[name] == pytest.approx(whole[name], abs=0.1) for name in full)


def test_int8_is_refused_on_a_gpu(text_encoder):
    with pytest.raises(SettingError, match="int8 is for an x86 CPU"):
        SentenceModel(encoder=text_encoder, precision="int8").load("cuda")


def test_a_run_in_int8_keeps_whole_weights_and_captions_as_it_validated(scenes, judges, tmp_path):
    backbone, runs = judges["image_match"]["model"], {}
    for precision in ("float32", "int8"):
        settings = (
            f"encoder.model={backbone}",
            "encoder.image_size=32",
            f"encoder.precision={precision}",
            "rl.steps=0",
        )
        train(scenes, tmp_path / precision, *settings)
        runs[precision] = SavedModel.load(find_model(tmp_path / precision)).encoders["image"]
    torch.testing.assert_close(runs["int8"].state_dict(), runs["float32"].state_dict(), rtol=0, atol=0)
    full, whole = (np.fromfile(path, np.float16) for path in sorted(tmp_path.glob("*/features/*/*/features.f16")))
    assert 1e-4 < np.linalg.norm(whole - full) / np.linalg.norm(full) < 0.15

    encoder = runs["int8"].frozen()
    pixels = torch.stack([*map(encoder.pixels, PHOTOS)])
    alone = torch.cat([encode_without_gradient(encoder, each[None]) for each in pixels])
    torch.testing.assert_close(encode_without_gradient(encoder, pixels), alone, rtol=1e-3, atol=1e-4)
    captioner = capcritic.load_captioner(tmp_path / "int8", device="cpu")
    written = json.loads((tmp_path / "int8/predictions/val-xe.json").read_text())
    paths = {each.image_id: each.path for each in read_examples(scenes)}
    assert captioner.caption([paths[each["image_id"]] for each in written]) == [each["caption"] for each in written]
