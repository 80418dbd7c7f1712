import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import save_backbone
from tiny_text import POSITIONS, save_infersent, save_text_encoder, sentences

from capcritic.common.errors import RewardError, SettingError
from capcritic.embedder.text.sentence_encoder import batches_by_length
from capcritic.embedder.text.sentences import SentenceModel

TEXTS = [*sentences(random.Random(0), 40), "a zebu", "café"]


def load(**settings):
    return SentenceModel(table="hinge", **settings).load("cpu")


@pytest.mark.parametrize("family", ["bert", "roberta", "t5"])
@torch.no_grad()
def test_each_last_layer_is_averaged_as_for_a_sentence_alone(tmp_path, family):
    folder = str(save_text_encoder(tmp_path, family))
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    model = model.encoder if family == "t5" else model
    encoder = load(encoder=folder, layers=2)
    for text, vector in zip(TEXTS, encoder.encode(TEXTS), strict=True):
        states = model(tokenizer(text, return_tensors="pt").input_ids, output_hidden_states=True).hidden_states
        np.testing.assert_allclose(vector, torch.stack([states[2][0].mean(0), states[3][0].mean(0)]), atol=1e-5)

    kept = (510 if family == "t5" else POSITIONS - 4) - 1
    at_limit, beyond, other = encoder.encode(["a " * kept + end for end in ("dog", "dog" + " cat" * 9999, "cat")])
    np.testing.assert_allclose(at_limit, beyond, atol=1e-5)
    assert not np.allclose(at_limit, other, atol=1e-5)


def test_a_special_token_in_a_caption_is_text(text_encoder):
    assert np.array_equal(*(load(encoder=text_encoder).encode([text]) for text in ("a [SEP]", "a [ sep ]")))


def test_the_fingerprint_follows_the_weights_and_layers_but_not_the_folder(text_encoder, tmp_path):
    same, other = (str(save_text_encoder(tmp_path / str(seed), seed=seed)) for seed in (0, 1))
    prints = [load(encoder=name, layers=n).fingerprint for name, n in [(same, 1), (other, 1), (same, 2)]]
    assert len(set(prints)) == 3
    assert prints[0] == load(encoder=text_encoder).fingerprint


def test_an_unusable_model_is_refused_with_the_cause(text_encoder, tmp_path):
    for file in save_text_encoder(tmp_path / "wordless").glob("tokenizer*"):
        file.unlink()
    for settings, cause in [
        ({"encoder": text_encoder, "layers": 4}, "it has 3 layers, and 4 were asked for"),
        ({"encoder": str(save_backbone(tmp_path / "vit"))}, "it takes pixel_values, not text"),
        ({"encoder": str(tmp_path / "wordless")}, "tokenizer"),
        ({"encoder": str(tmp_path)}, "config.json"),
    ]:
        with pytest.raises(SettingError, match=rf"(?s)Cannot use hinge\.encoder = .* as a sentence encoder: .*{cause}"):
            load(**settings)


@given(st.lists(st.integers(0, 2000) | st.integers(0, 30), max_size=300))
def test_batches_hold_every_sentence_once_with_little_padding(lengths):
    batches = [[lengths[row] for row in rows] for rows in batches_by_length(lengths, 1024, 48)]
    rows = [row for rows in batches_by_length(lengths, 1024, 48) for row in rows]
    assert sorted(rows) == [row for row, length in enumerate(lengths) if length]
    for batch in batches:
        assert len(batch) * max(batch) <= min(sum(batch) + 48, max(1024, *batch))


@pytest.mark.parametrize(("version", "sizes"), [(1, (6, 5)), (2, (6, 5)), (2, (300, 2048))])
@torch.no_grad()
def test_infersent_is_the_maximum_of_a_bilstm_over_known_words(tmp_path, version, sizes):
    settings, lstm, vectors = save_infersent(tmp_path, version, *sizes)
    first, last = {1: ("<s>", "</s>"), 2: ("<p>", "</p>")}[version]
    texts = TEXTS if sizes[1] == 5 else TEXTS[-4:]
    found = load(**settings).encode(texts)
    assert found.shape == (len(texts), 1, 2 * sizes[1])
    assert found.min() < 0, "or padding with zeros would go unnoticed"
    for text, vector in zip(texts, found, strict=True):
        words = np.array([vectors[word] for word in (first, *text.split(), last) if word in vectors], np.float32)
        np.testing.assert_allclose(vector[0], lstm(torch.from_numpy(words))[0].amax(0), atol=1e-5)


@pytest.mark.parametrize(
    "saved_again",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "  ").rstrip(),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_word_vectors_saved_another_way_are_the_same(tmp_path, version, saved_again):
    settings, _, _ = save_infersent(tmp_path, version)
    path, expected = Path(settings["word_vectors"]), load(**settings).encode(TEXTS)
    path.write_bytes(saved_again(path.read_text("utf-8")).encode())
    assert np.array_equal(load(**settings).encode(TEXTS), expected)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_wrong_infersent_files_are_named_and_never_run(tmp_path):
    settings, _, _ = save_infersent(tmp_path, 1)
    words = Path(settings["word_vectors"])
    for text, cause in [
        ("a 1 2 3\n", "line 1: expected a word and 6 numbers.* found 3"),
        ("a" + " 1" * 9 + "\n", "line 1: .* found 9"),
        ("a 1 2 3 4 5 6\n\nb 1 2", "line 3"),
        ("", "holds no word vectors"),
    ]:
        words.write_text(text)
        with pytest.raises(SettingError, match=rf"words\.txt.*{cause}"):
            load(**settings)
    words.write_text("a 1 2 3 4 5 6\ndog 1 2 3 4 5 x\n")
    with pytest.raises(RewardError, match="the vector of 'dog'"):
        load(**settings).encode(["a dog"])

    for content, cause in [({"x": torch.ones(1)}, "not InferSent's"), (Trap(tmp_path / "ran"), "tensors alone")]:
        torch.save(content, settings["encoder"])
        with pytest.raises(SettingError, match=cause):
            load(**settings)
    assert not (tmp_path / "ran").exists()
