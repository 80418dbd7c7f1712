"""Takes a tiny model of each family through XE, RL, `caption` and `export`. `make test-families` runs these tests."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from chat_models import assert_parts_give_the_plain_gradient, features_of, with_trained_adapter
from PIL import Image
from runs import invoke, metrics, train
from tiny_families import BUILDERS, save_family

import capcritic
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.image_budget import configure_images
from capcritic.learner.policies.pretrained.chat_storage import load_chat
from capcritic.learner.settings import ModelSettings

pytest.importorskip("torchvision", reason="These processors need torchvision. Run `make test-families`.")

SHAPES = [(96, 96), (320, 120), (100, 260), (900, 700)]
SETTINGS = "xe.epochs=6 xe.lr=1e-2 xe.log_every=1 rl.steps=2 rl.batch_size=3 rl.lr=1e-3 rl.log_every=1".split()
SETTINGS += ["rl.kl_weight=0.1", "decoding.beam=1", "decoding.max_length=12", "report.rewards=[]"]
SETTINGS += ["--reward=chrf"]  # A random model's words may match no reference, but some of its characters will.
CHAT_FAMILIES = [family for family in BUILDERS if family != "florence2"]


@pytest.fixture(scope="module")
def photos(scenes, tmp_path_factory):
    """A folder of captioned scenes, stretched to several shapes."""
    folder = tmp_path_factory.mktemp("photos")
    with (folder / "captions.jsonl").open("w") as captions:
        for number, example in enumerate(read_examples(scenes)[:20]):
            Image.open(example.path).resize(SHAPES[number % len(SHAPES)]).save(folder / f"{number}.png")
            split = "train" if number < 16 else "val"
            print(
                json.dumps({"image": f"{number}.png", "captions": example.captions[:2], "split": split}), file=captions
            )
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns a function from a family's name to its saved model."""
    models = {}

    def save(family):
        if family not in models:
            folder = tmp_path_factory.mktemp(family)
            models[family] = SimpleNamespace(folder=folder, tiny=save_family(folder, family))
        return models[family]

    return save


def load(folder, **settings):
    settings = {"prompt": "a big dog", "lora_rank": 4, "image_tokens": 512, "generation_prompt": True} | settings
    return with_trained_adapter(load_chat(str(folder), ModelSettings(pretrained="any", **settings)))


def plain_captions(folder, paths, prompt):
    """Captions photos as docs/pretrained.md shows, with nothing but transformers."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    captions = []
    for path in paths:
        if processor.chat_template:
            content = [{"type": "image", "path": str(path)}, {"type": "text", "text": prompt}]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        else:
            inputs = processor(text=prompt, images=Image.open(path), return_tensors="pt")
        ids = model.generate(**inputs)[0]
        if not model.config.is_encoder_decoder:
            ids = ids[inputs["input_ids"].shape[1] :]
        captions.append(" ".join(processor.decode(ids, skip_special_tokens=True).split()))
    return captions


@pytest.mark.parametrize("family", BUILDERS)
def test_a_family_trains_and_plain_transformers_then_writes_the_same_captions(family, saved, photos, tmp_path):
    run = tmp_path / "run"
    train(photos / "captions.jsonl", run, f"--model={saved(family).folder}", *SETTINGS, recipe=None)
    losses = [line["loss"] for line in metrics(run) if line["stage"] == "xe" and "loss" in line]
    assert losses[-1] < losses[0]
    assert all(line["grad_norm"] > 0 for line in metrics(run) if "reward" in line)

    model = run / "models" / "rl"
    paths = [photos / f"{number}.png" for number in range(16, 20)]
    ours = capcritic.load_captioner(model).caption(paths)
    assert any(ours)  # A random model may write only white space.

    invoke("export", model, tmp_path / "exported")
    prompt = json.loads((model / "model.json").read_text())["model"]["prompt"]
    assert plain_captions(tmp_path / "exported", paths, prompt) == ours
    assert capcritic.load_captioner(tmp_path / "exported").caption(paths) == ours

    # An adapter cannot limit OneVision's tiles, so there the model sees more of the largest photo.
    compared = 3 if family == "llava_onevision" else 4
    assert plain_captions(model, paths, prompt)[:compared] == ours[:compared]


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_sampling_and_each_way_to_a_gradient_agree_with_the_plain_pass(family, saved, photos):
    chat_model = load(saved(family).folder, image_tokens=140)
    assert_parts_give_the_plain_gradient(chat_model, [Image.open(photos / f"{number}.png") for number in range(3)])


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_a_caption_ends_with_the_token_at_which_the_real_model_stops(family, saved):
    vocabulary = load(saved(family).folder).captioner.vocabulary
    assert vocabulary.hf_tokenizer.convert_ids_to_tokens(vocabulary.end_id) == saved(family).tiny.stop_token


def image_token_count(chat_model, size):
    inputs = chat_model.tower.preprocess(Image.new("RGB", size))
    return int((inputs["input_ids"] == chat_model.captioner.model.config.image_token_id).sum())


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_a_large_photo_keeps_to_the_budget_of_tokens(family, saved):
    chat_model = load(saved(family).folder)
    for size in [(4000, 3000), (2000, 2000), (3000, 800)]:
        assert 64 <= image_token_count(chat_model, size) <= 512


@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen3_vl", "internvl", "llava_onevision", "mistral3", "gemma4", "glm4v"]
)
def test_a_larger_budget_is_used(family, saved):
    assert 650 < image_token_count(load(saved(family).folder, image_tokens=1300), (3000, 3000)) <= 1300


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_a_small_budget_works_for_small_and_narrow_photos(family, saved):
    photos = [Image.new("RGB", size) for size in [(96, 64), (160, 64), (256, 192), (40, 600)]]
    assert len(features_of(load(saved(family).folder, image_tokens=64), photos)["pooled"]) == len(photos)


def test_aya_visions_tiles_keep_to_the_budget(saved):
    images = transformers.GotOcr2ImageProcessor(size={"height": 364, "width": 364})
    processor = transformers.AyaVisionProcessor(images, saved("internvl").tiny.processor.tokenizer)
    configure_images(processor, None, 512, {})
    assert processor.image_processor.max_patches == 2  # With the thumbnail, that is 3 tiles of 169 tokens.


def test_the_image_processors_own_options_override_the_budget(saved):
    qwen = load(saved("qwen2_5_vl").folder, image_options={"max_pixels": 100 * 28 * 28})
    assert image_token_count(qwen, (2000, 2000)) == 100
    internvl = load(saved("internvl").folder, image_options={"crop_to_patches": True})
    assert image_token_count(internvl, (4000, 3000)) == 13 * 256


@pytest.mark.parametrize(
    ("family", "generation_prompt", "earlier_prompt"),
    [
        ("qwen3_5", "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n\n</think>\n\n"),
        ("gemma4", "model\n<|channel>thought\n<channel|>", "<|turn>model\n"),
    ],
)
def test_the_prompt_is_that_of_generation_without_thinking(family, generation_prompt, earlier_prompt, saved):
    for is_new_run, ending in [(True, generation_prompt), (False, earlier_prompt)]:
        chat_model = load(saved(family).folder, generation_prompt=is_new_run)
        ids = features_of(chat_model, [Image.new("RGB", (64, 64))])["0:input_ids"][0]
        assert chat_model.tower.processor.decode(ids).endswith(ending)
