"""The judging models against plain transformers, and on text that is longer than they read."""

import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny_judges import TEXT_TOWER_POSITIONS, save_classifier, save_two_towers
from tiny_text import sentences
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from capcritic.common.errors import SettingError
from capcritic.common.sentences import split_sentences
from capcritic.embedder.judges import InferenceModel, PhotoTextModel, WordModel


def encoder_of(model):
    loaded = model.load("cpu")
    return lambda inputs: model.encode(loaded, inputs)


def pieces_of(text):
    return split_sentences(text)[0].pieces


def test_word_vectors_are_the_encoders_own(text_encoder):
    tokens = transformers.AutoTokenizer.from_pretrained(text_encoder)("a red dog", return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(text_encoder)(**tokens).last_hidden_state[0].detach().numpy()
    rows, _ = encoder_of(WordModel(name=text_encoder))([pieces_of("A red dog."), pieces_of("the cat sits on a dog")])
    assert rows == pytest.approx(np.vstack([states.mean(0), states[1:4]]), abs=2e-3)


def test_words_that_the_encoder_cannot_spell_match_only_themselves(text_encoder):
    first, same, other = (rows[1] for rows in encoder_of(WordModel(name=text_encoder))([("ก",), ("ก",), ("ข",)]))
    assert first @ same == pytest.approx(first @ first) and first @ other < 0.7 * (first @ first)


def test_no_model_cuts_long_text(judges):
    first, second = (" ".join(["a red dog"] * 19 + [last]) for last in ("runs", "sits"))
    a, b = encoder_of(WordModel(name=judges["critic"]["encoder"]))([pieces_of(first), pieces_of(second)])
    assert len(a) == 59 and a[-1].any() and not np.allclose(a[-1], b[-1])
    verdicts = encoder_of(InferenceModel(name=judges["critic"]["classifier"]))
    rows = verdicts([(first, first), (first, second), (second, first)])
    assert not np.allclose(rows[0], rows[1]) and not np.allclose(rows[0], rows[2])
    assert not np.allclose(*encoder_of(PhotoTextModel(name=judges["image_match"]["model"]))([first, second]))


def test_verdicts_are_the_classifiers_own_at_any_length(judges):
    folder, rng = judges["critic"]["classifier"], random.Random(0)
    pairs = [*zip(sentences(rng, 30, longest=25), sentences(rng, 30, longest=4), strict=True)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = torch.cat([plain(**tokenizer(*pair, return_tensors="pt")).logits for pair in pairs])[:, [1, 2, 0]]
    encode = encoder_of(InferenceModel(name=folder))
    assert encode(pairs) == pytest.approx(expected.detach().numpy(), abs=1e-5)
    assert np.concatenate([encode([pair]) for pair in pairs]) == pytest.approx(expected.detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_a_photo_and_a_sentence_give_the_models_own_logit(tmp_path, family):
    folder, texts = save_two_towers(tmp_path, family), ["a red dog", "the large blue cross is above a cat"]
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8))
    padding = {"padding": "max_length", "max_length": TEXT_TOWER_POSITIONS, "return_tensors": "pt"}
    ids = transformers.AutoTokenizer.from_pretrained(folder)(texts, **padding).input_ids
    pixels = AutoImageProcessor.from_pretrained(folder)([photo], return_tensors="pt").pixel_values
    expected = transformers.AutoModel.from_pretrained(folder)(ids, pixels).logits_per_image[0].tolist()
    first, seen, second, _ = encoder_of(PhotoTextModel(name=folder))(
        [texts[0], photo, texts[1], photo.resize((9000, 3))]
    )
    bias = seen[-1] if family == "Siglip" else 0
    assert [first @ seen + bias, second @ seen + bias] == pytest.approx(expected, abs=1e-4)


def test_a_model_of_another_kind_is_refused_by_its_setting(tmp_path, text_encoder):
    with pytest.raises(SettingError, match=r"critic\.classifier.*its labels are \['bad', 'good'\]"):
        InferenceModel(name=save_classifier(tmp_path, ("good", "bad")), setting="critic.classifier").load("cpu")
    with pytest.raises(SettingError, match="a bert model does not match photos with text"):
        PhotoTextModel(name=text_encoder).load("cpu")
