"""No tensor is left on the wrong device. This shows where tensors are, and nothing about CUDA's own kernels."""

import copy

import pytest
import torch
from second_device import second_device, syncs
from tiny import random_features, save_backbone, save_detector, tiny_captioner

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common.dataset import Example
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.images.backbone import EncoderSettings, ImageEncoder
from capcritic.embedder.images.detector import Detector, DetectorSettings
from capcritic.embedder.images.files import check_image
from capcritic.embedder.text.sentences import SentenceModel
from capcritic.learner.data.feature_statistics import fit_standardization, image_vectors
from capcritic.learner.data.features import ImageSet, cached_images, merge_image_sets
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.objectives.xe import CrossEntropy
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.decoding import greedy, sample
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.settings import DecodingSettings, ModelSettings, RlSettings, XeSettings
from capcritic.learner.training.evaluation import evaluate


def from_photos_to_scores(model, encoders, photos, cache, device):
    model, *encoders = (copy.deepcopy(each).to(device) for each in (model, *encoders))
    images = merge_image_sets([cached_images(photos, each, cache, "") for each in encoders])
    references = prepare_reference_set({str(each.image_id): each.captions for each in images.examples})
    scoring = inline_backend(references), references.name
    torch.manual_seed(0)
    fit_standardization(model, images)
    seen = {"image vectors": float(image_vectors(model, images).sum())}
    seen["xe"] = CrossEntropy(model, images, XeSettings(batch_size=4), 6, 0).backward(0)["loss"]
    for baseline in ("greedy", "sample"):
        settings = RlSettings(batch_size=3, samples=3, baseline=baseline, gamma=0.9, xe_weight=0.1)
        seen[baseline] = Reinforce(model, images, settings, 6, 0, *scoring).backward(0)["loss"]
    seen["gradient"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    return seen | evaluate(model, images, DecodingSettings(max_length=6), *scoring).scores


@pytest.mark.parametrize("kind", CAPTIONERS)
def test_features_both_stages_and_validation_give_what_they_give_on_the_cpu(scenes, tmp_path, kind):
    photos = [CaptionedPhoto(each, check_image(each.path)) for each in read_examples(scenes)[:4]]
    backbone = EncoderSettings(model=str(save_backbone(tmp_path / "vit")), cells=2)
    encoders = [ImageEncoder.create(backbone, CAPTIONERS[kind].feature_kind)]
    settings = ModelSettings(kind=kind, streams="both" if kind == "conv" else "global", hidden_size=8, dropout=0)
    if kind == "conv":
        detector = DetectorSettings(model=str(save_detector(tmp_path / "detr")), image_size=32, count=3)
        encoders.append(Detector.from_settings(detector))
    vocabulary = Vocabulary.from_captions((text for each in photos for text in each.example.captions), 3)
    sizes = {source: each.feature_shape[-1] for source, each in zip(settings.sources, encoders, strict=True)}
    model = settings.build(vocabulary, sizes)

    expected = from_photos_to_scores(model, encoders, photos, tmp_path / "here", torch.device("cpu"))
    with second_device() as device:
        assert from_photos_to_scores(model, encoders, photos, tmp_path / "there", device) == pytest.approx(
            expected, rel=0.01, abs=1e-3
        )


@torch.no_grad()
def test_a_sentence_encoder(text_encoder):
    encoder = SentenceModel(encoder=text_encoder).load("cpu")
    sentences = encoder.tokenize(["a big red dog", "a cat"])
    expected = encoder(sentences)
    with second_device() as device:
        vectors = encoder.prepare_for_inference(device, "float32")(sentences).cpu()
    torch.testing.assert_close(vectors, expected)


@pytest.mark.parametrize("kind", CAPTIONERS)
def test_the_host_never_waits_in_the_token_loop_and_seldom_in_a_step(kind):
    examples = [Example(number, None, (f"a b {number}",), "train") for number in range(4)]
    references = prepare_reference_set({str(each.image_id): each.captions for each in examples})
    with second_device() as device:
        model, counts = tiny_captioner(kind).to(device), set()
        features = {name: each.to(device) for name, each in random_features(4).items()}
        state = model.encode(features)
        syncs.clear()
        sample(model, state, 12, copies=3), greedy(model, state, 12)
        assert syncs == []
        sample(model, state, 12, static=False)
        assert len(syncs) > 2, "or the count would miss them"
        for max_length in (5, 25):
            scoring = inline_backend(references), references.name
            step = Reinforce(
                model, ImageSet(examples, lambda _: features), RlSettings(batch_size=4), max_length, 0, *scoring
            )
            syncs.clear()
            step.backward(0)
            counts.add(len(syncs))
    assert counts == {15 if model.parallel_forward else 6}, syncs


def test_a_tensor_that_is_left_behind_is_noticed():
    with second_device() as device, pytest.raises(RuntimeError, match="two devices"):
        tiny_captioner("fc").to(device).encode({"pooled": torch.zeros(2, 5)})
