import pytest
import torch
from tiny import save_backbone, save_detector

from capcritic.common.errors import SettingError
from capcritic.embedder.images.backbone import EncoderSettings, ImageEncoder
from capcritic.embedder.images.detector import Detector, DetectorSettings


@torch.no_grad()
def test_the_most_confident_detections_come_first_and_survive_saving(tmp_path):
    folder, pixels = str(save_detector(tmp_path / "detr")), torch.randn(2, 3, 32, 32)
    detector = Detector.from_settings(DetectorSettings(model=folder, image_size=32, count=4))
    output = detector.backbone(pixel_values=pixels)
    for objects, logits, queries in zip(detector(pixels), output.logits, output.last_hidden_state, strict=True):
        confidences = [max(scores.softmax(0)[:-1]) for scores in logits]
        assert torch.equal(objects, queries[sorted(range(9), key=lambda query: -confidences[query])[:4]])

    detector.save(tmp_path / "saved")
    again = Detector.load(tmp_path / "saved", detector.description)
    assert torch.equal(again(pixels), detector(pixels))
    assert again.fingerprint() == detector.fingerprint()
    assert Detector.from_settings(DetectorSettings(model=folder, image_size=32)).feature_shape == (9, 16)


def test_a_model_that_detects_nothing_is_refused(tmp_path):
    with pytest.raises(SettingError, match=r"objects\.model = .* as an object detector"):
        Detector.from_settings(DetectorSettings(model=str(save_backbone(tmp_path))))


@torch.no_grad()
def test_the_mean_of_the_cells_is_the_pooled_vector(tmp_path):
    settings, pixels = EncoderSettings(model=str(save_backbone(tmp_path)), cells=2), torch.randn(2, 3, 32, 32)
    cells, pooled = (ImageEncoder.create(settings, kind)(pixels) for kind in ("cells", "pooled"))
    assert cells.shape == (2, 4, 32)
    torch.testing.assert_close(cells.mean(1), pooled)
