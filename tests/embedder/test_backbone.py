import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from tiny import save_backbone

from capcritic.common.errors import SettingError
from capcritic.embedder.images.backbone import EncoderSettings, ImageEncoder


def create(folder, kind="pooled", **settings):
    return ImageEncoder.create(EncoderSettings(model=str(folder), **settings), kind)


@pytest.mark.parametrize(
    ("family", "pooled"), [("vit", 32), ("registers", 32), ("clip", 32), ("swin", 16), ("resnet", 16)]
)
def test_backbones_give_a_vector_and_a_grid_and_survive_saving(tmp_path, family, pooled):
    folder = save_backbone(tmp_path / "backbone", family)
    assert create(folder, "grid").feature_shape == (16, 16)
    encoder = create(folder)
    assert encoder.feature_shape == (pooled,)

    encoder.save(tmp_path / "saved")
    loaded, pixels = ImageEncoder.load(tmp_path / "saved", encoder.description), torch.randn(2, 3, 32, 32)
    assert torch.equal(loaded(pixels), encoder.train()(pixels))
    assert loaded.fingerprint() == encoder.fingerprint()


def test_a_grid_can_be_pooled_into_cells(tmp_path):
    folder = save_backbone(tmp_path)
    assert create(folder, "grid", cells=2).feature_shape == (16, 16)
    assert create(folder, "grid", cells=2, pool_grid=True).feature_shape == (4, 32)


def test_the_fingerprint_follows_what_shapes_the_features_and_nothing_else(tmp_path):
    folder = save_backbone(tmp_path / "a")
    fingerprint = create(folder).fingerprint()
    assert create(save_backbone(tmp_path / "copy")).fingerprint() == fingerprint
    others = [
        create(save_backbone(tmp_path / "retrained", seed=1)),
        create(folder, "grid"),
        create(folder, image_size=32, short_edge=40),
    ]
    assert len({fingerprint, *(encoder.fingerprint() for encoder in others)}) == 4


class Command:
    def __init__(self, trace):
        self.trace = trace

    def __reduce__(self):
        return open, (str(self.trace), "w")


def test_of_pickled_weights_only_tensors_are_read(tmp_path):
    weights = save_backbone(tmp_path) / "model.safetensors"
    fingerprint, tensors = create(tmp_path).fingerprint(), safetensors.torch.load_file(weights)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert create(tmp_path).fingerprint() == fingerprint
    torch.save({"extra": Command(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SettingError, match="holds more than tensors"):
        create(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_hub_revision_chooses_the_weights(tmp_path):
    """In a cache that is laid out as the hub's client keeps one."""
    repository, expected = tmp_path / "models--lab--model", []
    (repository / "refs").mkdir(parents=True)
    for revision, family, commit in (("main", "vit", "a" * 40), ("v2", "resnet", "b" * 40)):
        expected.append(create(save_backbone(repository / "snapshots" / commit, family)).fingerprint())
        (repository / "refs" / revision).write_text(commit)
    program = (
        "from capcritic.embedder.images.backbone import *\n"
        "for name in 'lab/model', 'lab/model@v2':\n"
        "    print(ImageEncoder.create(EncoderSettings(model=name), 'pooled').fingerprint())"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split() == expected


def test_missing_weights_are_not_silently_random(tmp_path):
    weights = save_backbone(tmp_path, "resnet") / "model.safetensors"
    kept = {name: each for name, each in safetensors.torch.load_file(weights).items() if "stages.1" not in name}
    safetensors.torch.save_file(kept, weights)
    with pytest.raises(SettingError, match="its weights lack"):
        create(tmp_path)


@pytest.mark.parametrize(("family", "settings"), [("text", {}), ("vit", {"image_size": 64})])
def test_an_unsuitable_model_fails_as_it_is_loaded(tmp_path, family, settings):
    with pytest.raises(SettingError, match=r"Cannot use encoder\.model = .* as an image encoder"):
        create(save_backbone(tmp_path, family), **settings)
