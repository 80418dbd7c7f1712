"""Chat models behind the captioner's interface, against their own forward pass and `generate`."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from second_device import second_device
from tiny_chat import CHAT_FAMILIES, plain_chat_model, plain_inputs, save_chat_model, save_qwen

from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError, StorageError
from capcritic.embedder.images.files import check_image
from capcritic.embedder.images.record_cache import RecordCache
from capcritic.learner.data.chat_features import cached_chat_images, compute_chat_features
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.objectives.losses import cross_entropy_loss
from capcritic.learner.policies.beam_search import beam_search
from capcritic.learner.policies.decoding import Captions, greedy, sample
from capcritic.learner.policies.pretrained import chat_storage
from capcritic.learner.policies.pretrained.chat_storage import check_incremental_decoding, load_adapted, load_chat
from capcritic.learner.policies.search_rules import SearchRules
from capcritic.learner.policies.teacher_forcing import rescore, teacher_forced_logits
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import DecodingSettings, ModelSettings

_NOISE = np.random.default_rng(0)
PHOTOS = [Image.fromarray(_NOISE.integers(0, 255, (*size, 3), np.uint8)) for size in ((40, 50), (90, 30), (32, 32))]
PROMPT, CPU = "a big dog", torch.device("cpu")


@pytest.fixture(scope="module", params=CHAT_FAMILIES)
def folder(request, tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp(request.param), request.param)


def settings(rank=4, **more):
    return ModelSettings(pretrained="any", prompt=PROMPT, lora_rank=rank, **more)


def loaded(name, rank=4, **more):
    """With an adapter that does something, as a new one does not."""
    chat_model = load_chat(str(name), settings(rank, **more))
    chat_model.move(CPU)
    torch.manual_seed(0)
    for key, weight in chat_model.captioner.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.05)
    return chat_model


def features_of(chat_model, photos=PHOTOS):
    return compute_chat_features(chat_model.tower, [*map(chat_model.tower.preprocess, photos)])


def own_log_probs(model, inputs, vocabulary, tokens, temperature):
    """One caption, with no cache and no padding, through the whole model as transformers runs it."""
    ids, prompt = torch.tensor([[*map(vocabulary.swap_end, tokens)]]), inputs["input_ids"]
    more = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    more["mm_token_type_ids"] = more["token_type_ids"]
    whole = {key: torch.cat([each, more[key][:, :-1]], 1) if key in more else each for key, each in inputs.items()}
    logits = model(**whole).logits[0, prompt.shape[1] - 1 :] / temperature
    return logits.index_fill(1, torch.tensor(vocabulary.banned_ids), -1e9).log_softmax(1).gather(1, ids.T)[:, 0]


@pytest.mark.parametrize(("rank", "static"), [(4, False), (0, True)])
def test_sampled_rescored_and_the_models_own_log_probabilities_and_gradients_agree(folder, rank, static, tmp_path):
    chat_model = loaded(folder, rank)
    captioner, state = chat_model.captioner, chat_model.captioner.encode(features_of(chat_model))
    with torch.no_grad():
        samples = sample(captioner, state, 16, static, copies=6, temperature=0.7)
    again, mask = rescore(captioner, state, samples, 0.7), samples.mask
    assert len(mask.sum(1).unique()) > 1, "there must be padding"
    torch.testing.assert_close(again.log_probs[mask], samples.log_probs[mask], atol=1e-4, rtol=1e-4)

    chat_model.save(DecodingSettings(), tmp_path)
    model = peft.PeftModel.from_pretrained(plain_chat_model(folder), tmp_path, is_trainable=True) if rank else None
    model = model.get_base_model().eval() if model else plain_chat_model(tmp_path)
    inputs = [plain_inputs(tmp_path, photo, PROMPT) for photo in PHOTOS]
    captions = (each[own].tolist() for each, own in zip(samples.tokens, mask, strict=True))
    own = [own_log_probs(model, inputs[at // 6], captioner.vocabulary, each, 0.7) for at, each in enumerate(captions)]
    torch.testing.assert_close(samples.log_probs[mask], torch.cat(own), atol=0.01, rtol=0)  # We keep photos in float16.

    again.log_probs.sum().backward()
    torch.cat(own).sum().backward()
    theirs, trained = (
        dict(model.named_parameters()),
        [*filter(lambda each: each[1].requires_grad, captioner.model.named_parameters())],
    )
    assert trained and not any("vision" in name or bool(rank) != ("lora_" in name) for name, _ in trained)
    for name, weight in trained:
        assert (weight.grad - theirs[name].grad).norm() <= 0.02 * theirs[name].grad.norm() + 1e-4, name


@torch.no_grad()
def test_qwens_positions_and_deeper_features_are_its_own(tmp_path, monkeypatch):
    processor = save_qwen(tmp_path)
    monkeypatch.setattr(chat_storage, "load_pretrained_component", lambda *_: processor)
    chat_model = loaded(tmp_path)
    captioner, state = chat_model.captioner, chat_model.captioner.encode(features_of(chat_model))
    check_incremental_decoding(chat_model, "Qwen")
    samples, inputs = sample(captioner, state, 6), [*map(chat_model.tower.preprocess, PHOTOS)]
    assert "mask" in state and samples.mask.all() and (state["position"] < state["mask"].sum(1)).all()
    pairs = zip(inputs, samples.tokens.tolist(), strict=True)
    own = torch.stack([own_log_probs(captioner.model, each, captioner.vocabulary, row, 1) for each, row in pairs])
    for ours in (samples, rescore(captioner, state, samples)):
        torch.testing.assert_close(ours.log_probs, own, atol=0.005, rtol=0)


def test_prompts_of_several_lengths_share_a_batch(tmp_path):
    for family, options in (("llava-next", {}), ("smolvlm", {"do_image_splitting": True})):
        chat_model = loaded(save_chat_model(tmp_path / family, family), image_options=options)
        captioner, features = chat_model.captioner, features_of(chat_model)
        assert len({each.shape for name, each in features.items() if name.endswith("input_ids")}) > 1
        alone = [
            beam_search(captioner, captioner.encode(features_of(chat_model, [each])), 8, 3).tokens for each in PHOTOS
        ]
        assert torch.equal(beam_search(captioner, captioner.encode(features), 8, 3).tokens, torch.cat(alone))


@pytest.mark.parametrize("length", [1, 2, 3])
def test_the_shortest_captions_have_a_gradient(folder, length):
    chat_model = loaded(folder)
    captions = Captions(torch.tensor([[*[70] * (length - 1), END]] * len(PHOTOS)))
    logits = teacher_forced_logits(chat_model.captioner, chat_model.captioner.encode(features_of(chat_model)), captions)
    logits.square().sum().backward()
    assert len(logits) == length * len(PHOTOS) and any(
        each.grad is not None for each in chat_model.captioner.parameters()
    )


def test_a_prompt_is_read_once_for_all_of_its_samples_and_their_gradient(folder):
    chat_model, read = loaded(folder), []
    captioner, features = chat_model.captioner, features_of(chat_model, PHOTOS[:1])
    captioner.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].shape[-1]))
    state = captioner.encode(features)
    with torch.no_grad():
        samples = sample(captioner, state, 5, copies=8)
    rescore(captioner, state, samples)
    assert read[0] == features["0:input_ids"].shape[1] and max(read[1:]) < 5


@torch.no_grad()
def test_the_adapter_and_the_merged_model_generate_our_captions_without_us(folder, tmp_path):
    chat_model, decoding = loaded(folder), DecodingSettings(beam=1, max_length=8)
    vocabulary = chat_model.captioner.vocabulary
    ours = greedy(chat_model.captioner, chat_model.captioner.encode(features_of(chat_model)), 8).decode(vocabulary)[0]
    chat_model.save(decoding, tmp_path / "adapter")
    chat_model.merge_adapter().save(decoding, tmp_path / "merged")
    for saved in (tmp_path / "adapter", tmp_path / "merged"):
        model, config = plain_chat_model(saved), transformers.GenerationConfig.from_pretrained(saved)
        model.generation_config = config
        for photo, caption in zip(PHOTOS, ours, strict=True):
            inputs = plain_inputs(saved, photo, PROMPT)
            ids = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
            assert " ".join(vocabulary.hf_tokenizer.decode(ids, skip_special_tokens=True).split()) == caption


def test_the_copy_for_the_kl_term_has_only_the_adapter_twice(folder):
    chat_model = loaded(folder)
    captioner, copy, features = chat_model.captioner, chat_model.captioner.frozen_copy(), features_of(chat_model)
    held = {weight.data_ptr() for weight in captioner.parameters()}
    assert all(("lora_" in name) == (weight.data_ptr() not in held) for name, weight in copy.named_parameters())
    before = captioner.encode(features)["logits"]
    for weight in (each for each in captioner.parameters() if each.requires_grad):
        weight.data += 0.1
    assert torch.equal(copy.encode(features)["logits"], before)
    assert not torch.allclose(captioner.encode(features)["logits"], before)


def test_a_caption_has_the_tokens_that_the_template_gives_it_and_stays_text(folder):
    chat_model = loaded(folder)
    vocabulary, tokenizer = chat_model.captioner.vocabulary, chat_model.tower.processor.tokenizer
    expected = tokenizer(" a red circle<end>", add_special_tokens=False)["input_ids"]
    assert [*map(vocabulary.swap_end, vocabulary.encode("a red circle\n"))] == expected
    tokens = vocabulary.encode("a <image> <end> dog")
    assert not {*tokens} & {*vocabulary.banned_tokens} and vocabulary.decode(tokens) == "a <image> <end> dog"


def test_no_tensor_is_left_on_the_wrong_device(folder):
    def work(chat_model):
        check_incremental_decoding(chat_model, "it")
        captioner, state = chat_model.captioner, chat_model.captioner.encode(features_of(chat_model))
        with torch.no_grad():
            samples = sample(captioner, state, 5, uniforms=uniforms.to(captioner.device), copies=2)
            beams = beam_search(captioner, state, 5, 2, SearchRules(min_length=2, no_repeat=2))
        loss = rescore(captioner, state, samples).log_probs.mean() + cross_entropy_loss(captioner, state, beams)
        loss.backward()
        return loss.item()

    uniforms = torch.rand(5, 6, 1, generator=torch.Generator().manual_seed(0))
    expected, chat_model = work(loaded(folder)), loaded(folder)
    with second_device() as device:
        chat_model.move(device)
        assert work(chat_model) == pytest.approx(expected, rel=0.01)


def test_a_model_that_we_would_feed_wrongly_is_refused(folder):
    chat_model = loaded(folder)
    check_incremental_decoding(chat_model, "it")
    seen = chat_model.tower.encode_image
    chat_model.tower.encode_image = lambda inputs: {key: -each for key, each in seen(inputs).items()}
    with pytest.raises(SettingError, match="other probabilities"):
        check_incremental_decoding(chat_model, "it")


def test_where_bf16_suits_the_frozen_weights_are_in_it_and_the_adapter_is_not(folder, monkeypatch):
    chat_model = loaded(folder)
    expected = chat_model.captioner.encode(features := features_of(chat_model))["logits"].softmax(1)
    monkeypatch.setattr(chat_storage, "uses_bf16", lambda device: True)
    chat_model.move(CPU)
    kinds = {(weight.requires_grad, weight.dtype) for weight in chat_model.captioner.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    with torch.autocast("cpu", torch.bfloat16):
        found = chat_model.captioner.policy(chat_model.captioner.encode(features)["logits"]).exp()
    assert found.dtype == torch.float32 and (found - expected).abs().sum(1).max() < 0.3


def test_an_adapter_refuses_another_base_and_runs_nothing_that_its_configuration_names(tmp_path):
    chat_model = loaded(save_chat_model(tmp_path / "base", "llava"))
    chat_model.save(DecodingSettings(), saved := tmp_path / "saved")
    config = json.loads((saved / "adapter_config.json").read_text())
    named = {"megatron_config": {"any": 1}, "megatron_core": "no_such_module"}
    (saved / "adapter_config.json").write_text(json.dumps(config | named))
    load_adapted(saved, settings(), chat_model.base_digest)
    with pytest.raises(SettingError, match="peft adapter"):
        load_chat(str(saved), settings())
    save_chat_model(tmp_path / "base", "llava", seed=1)
    with pytest.raises(SettingError, match="not those that the adapter was trained on"):
        load_adapted(saved, settings(), chat_model.base_digest)


def test_another_prompt_reuses_what_the_vision_half_saw(folder, tmp_path):
    photos = []
    for number, image in enumerate(PHOTOS):
        image.save(path := tmp_path / f"{number}.png")
        photos.append(CaptionedPhoto(Example(number, path, ("a dog",), "train"), check_image(path)))
    for prompt in (PROMPT, "two dogs"):
        chat_model = load_chat(str(folder), ModelSettings(pretrained="any", prompt=prompt, lora_rank=4))
        expected = features_of(chat_model)
        if prompt != PROMPT:
            chat_model.tower.encode_image = lambda inputs: pytest.fail("A photo was encoded again.")
        cached = cached_chat_images(photos, chat_model.tower, tmp_path, "Features").features(np.arange(len(photos)))
        torch.testing.assert_close(cached, expected, rtol=0, atol=0)


def test_a_damaged_record_is_never_read(tmp_path):
    cache = RecordCache(tmp_path, "key")
    cache.put(b"photo", {"seen": torch.arange(6.0)})
    assert cache.get(b"photo")["seen"].tolist() == [0, 1, 2, 3, 4, 5] and not cache.has(b"other")
    (path,) = cache.folder.glob("*/*")
    for damaged in (path.read_bytes()[:-1] + b"\0", b"", bytes(4)):
        path.write_bytes(damaged)
        assert not cache.has(b"photo")
        with pytest.raises(StorageError, match="damaged"):
            cache.get(b"photo")


@pytest.mark.system
def test_smolvlms_sampled_and_rescored_log_probabilities_agree():
    chat_model = load_chat(name := "HuggingFaceTB/SmolVLM-256M-Instruct", settings())
    chat_model.move(CPU)
    check_incremental_decoding(chat_model, name)
    captioner = chat_model.captioner
    with torch.no_grad():
        state = captioner.encode(features_of(chat_model, PHOTOS[:1]))
        samples = sample(captioner, state, 12, copies=4)
        again = rescore(captioner, state, samples)
    torch.testing.assert_close(again.log_probs[samples.mask], samples.log_probs[samples.mask], atol=5e-4, rtol=0)
