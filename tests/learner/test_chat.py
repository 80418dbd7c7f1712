"""Chat models behind the captioner's interface, against their own forward pass and `generate`."""

import json

import chat_models
import numpy as np
import pytest
import torch
import transformers
from chat_models import assert_parts_give_the_plain_gradient, with_trained_adapter
from PIL import Image
from second_device import second_device
from tiny_chat import CHAT_FAMILIES, plain_chat_model, plain_inputs, save_chat_model, save_qwen

from capcritic.common.dataset import Example
from capcritic.common.errors import SettingError, StorageError
from capcritic.embedder.images.files import check_image
from capcritic.embedder.images.record_cache import RecordCache
from capcritic.learner.data.chat_features import cached_chat_images
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.objectives.losses import cross_entropy_of_part
from capcritic.learner.policies.beam_search import beam_search
from capcritic.learner.policies.captions import Captions
from capcritic.learner.policies.decoding import draw_uniforms, greedy, sample
from capcritic.learner.policies.large_captioner import Part, sample_in_parts
from capcritic.learner.policies.pretrained import chat_storage
from capcritic.learner.policies.pretrained.chat_check import check_incremental_decoding
from capcritic.learner.policies.pretrained.chat_storage import load_adapted, load_chat
from capcritic.learner.policies.search_rules import SearchRules
from capcritic.learner.policies.teacher_forcing import teacher_forced_logits
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import DecodingSettings, ModelSettings

_NOISE = np.random.default_rng(0)
PHOTOS = [Image.fromarray(_NOISE.integers(0, 255, (*size, 3), np.uint8)) for size in ((40, 50), (90, 30), (32, 32))]
PROMPT, CPU = "a big dog", torch.device("cpu")


@pytest.fixture(scope="module", params=CHAT_FAMILIES)
def folder(request, tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp(request.param), request.param)


def settings(rank=4, **more):
    return ModelSettings(**{"pretrained": "any", "prompt": PROMPT, "lora_rank": rank, "generation_prompt": True} | more)


def loaded(name, rank=4, **more):
    return with_trained_adapter(load_chat(str(name), settings(rank, **more)))


def features_of(chat_model, photos=PHOTOS):
    return chat_models.features_of(chat_model, photos)


def first_logits(captioner, features):
    logits, _ = captioner.step(captioner.encode(features), None)
    return logits


def rescored(captioner, features, captions, is_checkpointed=False):
    copies = len(captions.tokens) // len(features["pooled"])
    return captioner.token_log_probs(Part(features, slice(None), copies, is_checkpointed), captions, captioner.policy)


@pytest.mark.parametrize("rank", [4, 0])
def test_sampling_and_each_way_to_a_gradient_agree_with_the_plain_pass(folder, rank):
    chat_model = loaded(folder, rank)
    trained = [name for name, weight in chat_model.captioner.named_parameters() if weight.requires_grad]
    assert trained and not any("vision" in name or bool(rank) != ("lora_" in name) for name in trained)
    assert_parts_give_the_plain_gradient(chat_model, PHOTOS)


@torch.no_grad()
def test_the_loop_for_a_gpu_samples_the_same_captions_and_leaves_the_prompts_state_alone(folder):
    chat_model = loaded(folder)
    captioner = chat_model.captioner
    state = captioner.encode(features_of(chat_model))
    uniforms = draw_uniforms(captioner, 6 * len(PHOTOS), 16)
    on_cpu, on_gpu = (sample(captioner, state, 16, static, uniforms, copies=6) for static in (False, True))
    assert len(on_cpu.mask.sum(1).unique()) > 1, "some captions must end early"
    assert torch.equal(on_cpu.tokens, on_gpu.tokens)
    torch.testing.assert_close(on_cpu.log_probs[on_cpu.mask], on_gpu.log_probs[on_cpu.mask], atol=1e-4, rtol=0)


@torch.no_grad()
def test_beam_search_in_place_finds_what_a_search_that_copies_its_cache_does(folder, monkeypatch):
    chat_model = loaded(folder)
    captioner = chat_model.captioner
    state = captioner.encode(features_of(chat_model))
    in_place = beam_search(captioner, state, 16, 3, SearchRules(min_length=12))
    monkeypatch.setattr(captioner, "start_decoding", lambda state, *_: state)
    assert torch.equal(in_place.tokens, beam_search(captioner, state, 16, 3, SearchRules(min_length=12)).tokens)


def test_qwens_positions_and_deeper_features_are_its_own(tmp_path, monkeypatch):
    processor = save_qwen(tmp_path)
    monkeypatch.setattr(chat_storage, "load_processor", lambda _: processor)
    chat_model = loaded(tmp_path)
    check_incremental_decoding(chat_model, "Qwen")
    state = chat_model.captioner.encode(features_of(chat_model))
    assert "mask" in state and (state["position"] < state["mask"].sum(1)).all()
    assert_parts_give_the_plain_gradient(chat_model, PHOTOS)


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


def test_a_prompt_is_read_once_for_all_of_its_samples_and_once_for_their_gradient(folder):
    chat_model, read = loaded(folder), []
    captioner, features = chat_model.captioner, features_of(chat_model, PHOTOS[:1])
    captioner.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].shape[-1]))
    state = captioner.encode(features)
    with torch.no_grad():
        samples = sample(captioner, state, 5, copies=8)
    rescored(captioner, features, samples)
    assert [length for length in read if length >= 5] == [features["0:input_ids"].shape[1]] * 2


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
    before = first_logits(captioner, features)
    for weight in (each for each in captioner.parameters() if each.requires_grad):
        weight.data += 0.1
    assert torch.equal(first_logits(copy, features), before)
    assert not torch.allclose(first_logits(captioner, features), before)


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
        features = features_of(chat_model)
        (part,) = captioner.training_parts(features, beams, min_parts=1)
        loss = rescored(captioner, features, samples, is_checkpointed=True).mean()
        loss += cross_entropy_of_part(captioner, part, beams)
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
    expected = first_logits(chat_model.captioner, features := features_of(chat_model)).softmax(1)
    monkeypatch.setattr(chat_storage, "uses_bf16", lambda device: True)
    chat_model.move(CPU)
    kinds = {(weight.requires_grad, weight.dtype) for weight in chat_model.captioner.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    with torch.autocast("cpu", torch.bfloat16):
        found = chat_model.captioner.policy(first_logits(chat_model.captioner, features)).exp()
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
        chat_model = load_chat(str(folder), settings(prompt=prompt))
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
        features = features_of(chat_model, PHOTOS[:1])
        (samples,) = sample_in_parts(captioner, features, draw_uniforms(captioner, 4, 12), copies=4, temperature=1)
        again = rescored(captioner, features, samples)
    torch.testing.assert_close(again[samples.mask], samples.log_probs[samples.mask], atol=5e-4, rtol=0)
