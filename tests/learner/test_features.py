import numpy as np
import pytest
import torch
from tiny import FEATURES, random_features, tiny_captioner

from capcritic.common.errors import DataError
from capcritic.common.readers.examples import read_examples
from capcritic.embedder.images.backbone import EncoderSettings, ImageEncoder
from capcritic.embedder.images.files import check_image
from capcritic.learner.data.feature_statistics import fit_standardization, image_vectors
from capcritic.learner.data.features import ImageSet, cached_images, live_images
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.services.train.sample import write_sample

COUNT = 150
ALL = np.arange(COUNT)


@pytest.fixture
def photos(tmp_path):
    return [
        CaptionedPhoto(each, check_image(each.path)) for each in read_examples(write_sample(tmp_path / "data", COUNT))
    ]


@pytest.fixture
def encoder():
    """Counts the images that it encodes."""
    encoder = ImageEncoder.create(EncoderSettings(model="scratch", image_size=16), "pooled")
    encoder.encoded = []
    encoder.register_forward_hook(lambda module, inputs, output: encoder.encoded.append(len(output)))
    return encoder


def test_cached_features_are_the_encoders_and_are_computed_once(photos, encoder, tmp_path):
    cached_images(photos[:100], encoder, tmp_path / "cache", "")
    shuffled = [*photos[::-1], photos[-1]]
    cached = cached_images(shuffled, encoder, tmp_path / "cache", "").features(ALL + 1)
    assert sum(encoder.encoded) == COUNT
    torch.testing.assert_close(cached, live_images(shuffled, encoder).features(ALL + 1), rtol=2e-3, atol=1e-4)


def test_extraction_goes_on_from_where_it_was_cut_off(photos, encoder, tmp_path):
    expected = cached_images(photos, encoder, tmp_path / "unbroken", "").features(ALL)["pooled"]
    path = photos[140].example.path
    hidden = path.rename(tmp_path / "hidden")
    with pytest.raises(DataError, match=path.name):
        cached_images(photos, encoder, tmp_path / "cache", "")
    hidden.rename(path)
    for name in ("features.f16", "digests.bin"):  # What a kill in the middle of a write leaves.
        with next((tmp_path / "cache").rglob(name)).open("ab") as file:
            file.write(b"torn")

    encoder.encoded.clear()
    assert torch.equal(cached_images(photos, encoder, tmp_path / "cache", "").features(ALL)["pooled"], expected)
    assert sum(encoder.encoded) == COUNT - 128


@pytest.mark.parametrize("damage", ["zeroed", "zeroed, with no checksums", "one byte", "zeroed digests"])
def test_damaged_features_are_extracted_again(photos, encoder, tmp_path, damage):
    expected = cached_images(photos, encoder, tmp_path / "cache", "").features(ALL)["pooled"]
    (folder,) = (tmp_path / "cache").glob("*/*")
    path = folder / ("digests.bin" if "digests" in damage else "features.f16")
    content = path.read_bytes()
    path.write_bytes(bytes([content[0] ^ 1]) + content[1:] if damage == "one byte" else bytes(len(content)))
    if "no checksums" in damage:
        (folder / "checksums.bin").unlink(missing_ok=True)
    encoder.encoded.clear()
    for _ in range(2):
        found = cached_images(photos, encoder, tmp_path / "cache", "").features(ALL)["pooled"]
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-4)
        assert sum(encoder.encoded) == (1 if damage == "one byte" else COUNT)


def test_standardization_uses_every_region():
    model, grid = tiny_captioner("att"), torch.randn(40, 3, FEATURES) * torch.arange(1, FEATURES + 1) + 7
    mask = torch.ones(40, 3, dtype=torch.bool)
    fit_standardization(model, ImageSet([None] * 40, lambda rows: {"grid": grid[rows], "grid_mask": mask[rows]}))
    deviation, mean = torch.std_mean(model.standardized({"grid": grid}, "grid"), dim=(0, 1), correction=0)
    torch.testing.assert_close((mean, deviation), (torch.zeros(FEATURES), torch.ones(FEATURES)))


def test_each_stream_has_its_own_statistics_and_mean_without_padding():
    model, features = tiny_captioner("conv"), random_features(40)
    features["objects"] = features["objects"] * 9 + 3
    features["objects_mask"][:, 3] = False
    images = ImageSet([None] * 40, lambda rows: {name: tensor[rows] for name, tensor in features.items()})
    fit_standardization(model, images)
    for name, real in (("grid", 4), ("objects", 3)):
        deviation, mean = torch.std_mean(model.standardized(features, name)[:, :real], dim=(0, 1), correction=0)
        torch.testing.assert_close((mean, deviation), (torch.zeros_like(mean), torch.ones_like(mean)))
    expected = torch.cat([features["grid"].mean(1), features["objects"][:, :3].mean(1)], dim=1)
    torch.testing.assert_close(torch.from_numpy(image_vectors(model, images)), expected)
