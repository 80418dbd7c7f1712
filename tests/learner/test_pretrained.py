"""A transformers model behind the captioner's interface, against that model's own forward pass."""

import json
import re

import pytest
import torch
import transformers
from PIL import Image
from second_device import second_device
from tiny_pretrained import FAMILIES, plain_model, save_captioner

from capcritic.common.errors import SettingError
from capcritic.learner.objectives.losses import cross_entropy_loss
from capcritic.learner.policies.beam_search import beam_search
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.decoding import greedy, sample
from capcritic.learner.policies.pretrained.storage import load_captioner_and_tower, save_full_model
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.search_rules import SearchRules
from capcritic.learner.policies.teacher_forcing import rescore
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import DecodingSettings, ModelSettings

PHOTOS = [Image.new("RGB", (40, 50), colour) for colour in ("red", "navy", "white")]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_captioner(tmp_path_factory.mktemp(request.param), request.param)


def load_small_model(folder, prompt=""):
    captioner, tower = load_captioner_and_tower(str(folder), ModelSettings(pretrained=str(folder), prompt=prompt))
    with torch.no_grad():  # So that captions end, at different lengths.
        head = captioner.family.decoder.get_output_embeddings()
        head.weight[captioner.vocabulary.end_id] *= 3
    torch.manual_seed(0)
    return captioner, tower


def state_of(captioner, tower):
    return captioner.encode({"grid": tower(torch.stack([*map(tower.pixels, PHOTOS)]).to(captioner.device))})


def own_logits(model, processor, vocabulary, photo, tokens):
    """One caption, with no cache and no padding, through the whole model as transformers runs it."""
    ids = torch.tensor([[*vocabulary.prompt_ids, *map(vocabulary.swap_end, tokens[:-1])]])
    inputs = {"decoder_input_ids" if model.config.is_encoder_decoder else "input_ids": ids}
    return model(**processor(photo, return_tensors="pt"), **inputs).logits[0, -len(tokens) :]


@pytest.mark.parametrize(("prompt", "temperature"), [("", 1), ("a big", 0.7)])
def test_sampled_rescored_and_the_models_own_log_probabilities_and_gradients_agree(
    folder, prompt, temperature, tmp_path
):
    captioner, tower = load_small_model(folder, prompt)
    vocabulary, state = captioner.vocabulary, state_of(captioner, tower)
    with torch.no_grad():
        samples = sample(captioner, state, 12, copies=8, temperature=temperature)
    again, mask = rescore(captioner, state, samples, temperature), samples.mask
    assert len(mask.sum(1).unique()) > 1, "there must be padding"
    torch.testing.assert_close(again.log_probs[mask], samples.log_probs[mask], atol=1e-4, rtol=1e-4)

    save_full_model(captioner, tower, DecodingSettings(), tmp_path)
    (model, processor), expected = plain_model(tmp_path), []
    for row, tokens in enumerate(each[own].tolist() for each, own in zip(samples.tokens, mask, strict=True)):
        logits = own_logits(model, processor, vocabulary, PHOTOS[row // 8], tokens) / temperature
        log_probs = logits.index_fill(1, torch.tensor(vocabulary.banned_ids).long(), -1e9).log_softmax(1)
        expected.append(log_probs[range(len(tokens)), [*map(vocabulary.swap_end, tokens)]])
    torch.testing.assert_close(samples.log_probs[mask], torch.cat(expected), atol=1e-4, rtol=1e-4)

    # Theirs has a term for each token of a caption, and none for the prompt or for padding.
    again.log_probs.sum().backward()
    torch.cat(expected).sum().backward()
    theirs = dict(model.named_parameters())
    for name, weight in captioner.model.named_parameters():
        torch.testing.assert_close(weight.grad, theirs[name].grad, atol=2e-3, rtol=2e-3)


def test_linear_layers_read_no_padding_and_each_shared_beginning_once(folder):
    captioner, tower = load_small_model(folder, "a big")
    state, tokens_read = state_of(captioner, tower), []
    with torch.no_grad():
        samples = sample(captioner, state, 12, copies=8, temperature=0.3)
    layers = captioner.family.decoder.named_modules()
    widening = next(layer for name, layer in layers if name.endswith(("intermediate.dense", "mlp.c_fc")))
    widening.register_forward_hook(lambda _, inputs, output: tokens_read.append(inputs[0].shape[:-1].numel()))
    rescore(captioner, state, samples, 0.3)
    lengths = enumerate(zip(samples.tokens.tolist(), samples.mask.sum(1), strict=True))
    beginnings = {(row // 8, *tokens[:end]) for row, (tokens, length) in lengths for end in range(1, length)}
    assert tokens_read[-1] == len(beginnings) < samples.mask[:, 1:].sum()


@torch.no_grad()
def test_first_words_are_drawn_from_the_whole_distribution(folder):
    captioner, tower = load_small_model(folder)
    state = captioner.select(state_of(captioner, tower), torch.tensor([0]))
    counts = sample(captioner, state, 1, copies=20_000).tokens[:, 0].bincount(minlength=len(captioner.vocabulary))
    expected = captioner.policy(captioner.step(state, torch.tensor([END]))[0])[0].exp()
    torch.testing.assert_close(counts / 20_000, expected, atol=0.012, rtol=0)
    assert (counts > 0).sum() > 20 and not counts[captioner.vocabulary.banned_tokens].any()


@torch.no_grad()
def test_a_saved_model_generates_our_captions_without_us(folder, tmp_path):
    captioner, tower = load_small_model(folder)
    save_full_model(captioner, tower, DecodingSettings(beam=1, max_length=8), tmp_path)
    (model, processor), tokenizer = plain_model(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    # BLIP's generate does not read the folder's defaults.
    options = {"generation_config": model.generation_config} if model.config.model_type == "blip" else {}
    ids = model.generate(**processor(PHOTOS, return_tensors="pt"), **options)
    theirs = [" ".join(text.split()) for text in tokenizer.batch_decode(ids[:, 1:], skip_special_tokens=True)]
    assert theirs == greedy(captioner, state_of(captioner, tower), 8).decode(captioner.vocabulary)[0]
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path)) is type(
        transformers.AutoProcessor.from_pretrained(folder)
    )


def test_a_saved_frozen_encoder_finds_its_cached_features(folder, tmp_path):
    captioner, tower = load_small_model(folder)
    before = tower.fingerprint()
    save_full_model(captioner, tower, DecodingSettings(), tmp_path)
    assert load_small_model(tmp_path)[1].fingerprint() == before


def test_no_tensor_is_left_on_the_wrong_device(folder):
    def work(captioner, tower):
        state = state_of(captioner, tower)
        with torch.no_grad():
            samples = sample(captioner, state, 5, uniforms=uniforms.to(captioner.device), copies=2)
        beams = beam_search(captioner, state, 5, 2, SearchRules(min_length=2, no_repeat=2))
        loss = rescore(captioner, state, samples).log_probs.mean() + cross_entropy_loss(captioner, state, beams)
        loss.backward()
        return loss.item()

    uniforms = torch.rand(5, 6, 1)
    expected, parts = work(*load_small_model(folder)), load_small_model(folder)
    with second_device() as device:
        assert work(*(part.to(device) for part in parts)) == pytest.approx(expected, rel=0.01)


def test_captions_stay_text(folder):
    vocabulary = load_small_model(folder)[0].vocabulary
    assert vocabulary.decode(vocabulary.encode(" a big red circle\n")) == "a big red circle"
    tokens = vocabulary.encode("a [SEP] <|endoftext|> dog")
    assert Captions(torch.tensor([tokens])).mask.all() and vocabulary.decode(tokens).endswith("dog")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mllama"}, "does not take its photos as tokens.*TrlReward"),
        ({"model_type": "mine", "auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "needs its own code"),
        ({"model_type": "vit"}, r"it is a vit, not a chat model .*Florence2ForConditionalGeneration\.$"),
        ({"model_type": "florence2", "auto_map": {}}, "needs its own code. florence-community"),
        ({"model_type": "llama4"}, "cannot be run without its output layer"),
        ({"model_type": "blip", "architectures": ["BlipForQuestionAnswering"]}, "it is a BlipForQuestionAnswering"),
        ({"model_type": "git", "num_image_with_embedding": 6}, "videos"),
        ({}, "no config.json with a model_type"),
    ],
)
def test_another_kind_of_model_is_refused_by_its_configuration(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SettingError, match=message):
        load_captioner_and_tower(str(tmp_path), ModelSettings())


def test_a_model_without_its_tokenizer_is_refused(tmp_path):
    for path in save_captioner(tmp_path, "blip").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(SettingError, match="tokenizer"):
        load_captioner_and_tower(str(tmp_path), ModelSettings())


@pytest.mark.parametrize("caption", ["a man's t-shirt isn't red, at 3.50 or 1,000.", "dogs, 2 and/or 3"])
def test_word_pieces_are_joined_as_people_write(caption):
    pieces = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", *sorted({*re.findall(r"\w+|\S", caption + " t-shirt")})]
    tokenizer = transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})
    vocabulary = SubwordVocabulary(tokenizer, len(pieces), 3, 1, "", "ptb")
    assert vocabulary.decode(vocabulary.encode(caption)) == caption
