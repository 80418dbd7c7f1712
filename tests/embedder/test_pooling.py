"""A sentence encoder is pooled and prompted as its authors saved it."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from capcritic.common.errors import SettingError
from capcritic.embedder.judges import WordModel
from capcritic.embedder.text.sentences import SentenceModel
from capcritic.services.recipes import Recipe, build_recipe, upgrade_stored_recipe

TEXTS = ["a big dog runs", "the cat"]
POOLED = {
    "cls_token": lambda states: states[0],
    "mean_tokens": lambda states: states.mean(0),
    "max_tokens": lambda states: states.amax(0),
    "lasttoken": lambda states: states[-1],
}


def saved_as(text_encoder, folder, mode, **config):
    shutil.copytree(text_encoder, folder)
    (folder / "modules.json").write_text(json.dumps([{"path": "1_Pooling", "type": "models.Pooling"}]))
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{name}": name == mode for name in (*POOLED, "weightedmean_tokens")}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    return str(folder)


@torch.no_grad()
def token_states(folder, text):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[0]


@pytest.mark.parametrize("mode", POOLED)
def test_its_own_pooling_and_prompt_give_the_vectors(text_encoder, tmp_path, mode):
    folder = saved_as(text_encoder, tmp_path / "model", mode, prompts={"query": "red square ", "passage": "blue "})
    states = [token_states(folder, f"red square {text}") for text in TEXTS]
    expected = np.array([POOLED[mode](rows) for rows in states])
    assert SentenceModel(encoder=folder).load("cpu").encode(TEXTS)[:, 0] == pytest.approx(expected, abs=1e-5)

    rows = WordModel(name=folder).load("cpu").encode_words([("the", " ", "cat")])[0]
    assert rows[0] == pytest.approx(expected[1], abs=5e-3)
    assert rows[1:] == pytest.approx(states[1][3:5].numpy(), abs=5e-3), "the prompt's tokens belong to no word"


def test_e5_gets_its_prompt_by_its_name(text_encoder, tmp_path):
    folder = saved_as(text_encoder, tmp_path / "e5-small-v2", "mean_tokens")
    vector = SentenceModel(encoder=folder).load("cpu").encode(TEXTS)[0, 0]
    assert vector == pytest.approx(token_states(folder, f"query: {TEXTS[0]}").mean(0).numpy(), abs=1e-5)


def test_the_plain_mean_keeps_its_fingerprint_and_a_begun_run_keeps_the_mean(text_encoder, tmp_path):
    plain = SentenceModel(encoder=text_encoder).load("cpu").fingerprint
    by_mean, by_first = (saved_as(text_encoder, tmp_path / mode, mode) for mode in ("mean_tokens", "cls_token"))
    assert SentenceModel(encoder=by_mean).load("cpu").fingerprint == plain
    assert SentenceModel(encoder=by_first).load("cpu").fingerprint != plain
    assert SentenceModel(encoder=by_first, own_pooling=False).load("cpu").fingerprint == plain

    stored = Recipe().model_dump(mode="json") | {"hinge": {"encoder": by_first}}
    assert not build_recipe(upgrade_stored_recipe(stored, resumed=True), "").hinge.own_pooling
    assert build_recipe(upgrade_stored_recipe(stored, resumed=False), "").hinge.own_pooling


def test_an_unknown_pooling_is_an_error(text_encoder, tmp_path):
    with pytest.raises(SettingError, match=r"pools by weightedmean_tokens.*own_pooling=false"):
        SentenceModel(encoder=saved_as(text_encoder, tmp_path / "model", "weightedmean_tokens")).load("cpu")
