"""No tensor is left on the wrong device. This shows where tensors are, and nothing about CUDA's own kernels."""

import copy

import pytest
import torch
from second_device import second_device
from tiny import save_backbone, save_detector, tiny_captioner

from benchmarks.corpus import inline_backend, prepared_set
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.images.backbone import EncoderSettings, ImageEncoder
from capcritic.embedder.images.detector import Detector, DetectorSettings
from capcritic.embedder.images.files import check_image
from capcritic.embedder.text.sentences import SentenceModel
from capcritic.learner.data.features import cached_images, fit_standardization, image_vectors, joined
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.objectives.xe import CrossEntropy
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.settings import DecodingSettings, ModelSettings, RlSettings, XeSettings
from capcritic.learner.training.evaluation import evaluate


def from_photos_to_scores(model, encoders, photos, cache, device):
    model, *encoders = (copy.deepcopy(each).to(device) for each in (model, *encoders))
    images = joined([cached_images(photos, each, cache, "") for each in encoders])
    references = prepared_set({str(each.image_id): each.captions for each in images.examples})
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
    vocabulary = Vocabulary.count((text for each in photos for text in each.example.captions), 3)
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
        vectors = encoder.to(device)(sentences).cpu()
    torch.testing.assert_close(vectors, expected)


def test_a_tensor_that_is_left_behind_is_noticed():
    with second_device() as device, pytest.raises(RuntimeError, match="two devices"):
        tiny_captioner("fc").to(device).encode({"pooled": torch.zeros(2, 5)})
