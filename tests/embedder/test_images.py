import hashlib

import numpy as np
import pytest
from PIL import Image
from runs import ROOT

from capcritic.common.errors import DataError
from capcritic.embedder.images.backbone import Preprocessing
from capcritic.embedder.images.files import check_image, find_image_files, open_image


def picture():
    """Grey, with a white corner, so that any turn shows."""
    image = Image.new("RGB", (48, 32), (100, 100, 100))
    image.paste("white", (0, 0, 16, 16))
    return image


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", exif=exif)


def transparent(path):
    image = picture().convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 16, 16))
    image.save(path, "PNG")


def grey(scale, kind, offset=0):
    values = np.asarray(picture())[..., 0].astype(np.float64) * scale + offset
    return lambda path: Image.fromarray(values.astype(kind)).save(path, "TIFF")


SAVERS = {
    "heic": lambda path: path.write_bytes((ROOT / "tests" / "support" / "corner.heic").read_bytes()),
    "12-bit": grey(16, np.uint16),
    "32-bit holding 8": grey(1, np.int32),
    "32-bit holding 16": grey(257, np.int32),
    "float to 1": grey(1 / 255, np.float32),
    "float to 255": grey(1, np.float32),
    "grey": lambda path: picture().convert("L").save(path, "JPEG"),
    "cmyk": lambda path: picture().convert("CMYK").save(path, "JPEG"),
    "palette": lambda path: picture().quantize().save(path, "GIF"),
    "webp": lambda path: picture().save(path, "WEBP", lossless=True),
    "16-bit": lambda path: Image.fromarray(np.asarray(picture())[..., 0].astype(np.uint16) * 257).save(path, "PNG"),
    "alpha": transparent,
    "exif": turned,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_every_way_of_saving_gives_the_same_picture(tmp_path, kind):
    SAVERS[kind](tmp_path / "photo.jpg")
    assert len(check_image(tmp_path / "photo.jpg")) == 32
    assert np.abs(np.asarray(open_image(tmp_path / "photo.jpg"), int) - np.asarray(picture())).max() <= 4


@pytest.mark.parametrize("save", [grey(2**22, np.int32), grey(8, np.int32, -1024), grey(1e-5, np.float32)])
def test_values_of_no_usual_range_are_stretched_and_never_meet_features_of_black(tmp_path, save):
    save(path := tmp_path / "scan.tif")
    assert np.asarray(open_image(path))[[0, 20], 0, 0].tolist() == [255, 0]
    assert check_image(path) != hashlib.sha256(path.read_bytes()).digest()


def test_linked_folders_are_searched_once_and_what_cannot_be_opened_is_listed(tmp_path):
    for name in ("photos/own/a.png", "photos/raw.CR2", "elsewhere/b.heic"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for link, target in {"linked": "elsewhere", "again": "photos/own", "own/loop": "photos", "lost": "gone"}.items():
        (tmp_path / "photos" / link).symlink_to(tmp_path / target)
    found = [str(path.relative_to(tmp_path / "photos")) for path in find_image_files(tmp_path / "photos")]
    assert found == ["linked/b.heic", "lost", "own/a.png", "raw.CR2"]


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_a_truncated_file_is_found(tmp_path, form):
    path = tmp_path / "photo"
    Image.effect_noise((200, 200), 50).save(path, form)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(DataError, match="photo: unreadable image"):
        check_image(path)


def test_a_picture_past_the_pixel_limit_is_refused(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(DataError, match=r"huge\.ppm: .*exceeds limit"):
        check_image(tmp_path / "huge.ppm")


def test_folders_are_searched_for_visible_photos(tmp_path):
    for name in ("b.JPG", "sub/a.png", "notes.txt", "._b.JPG", ".cache/c.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_image_files(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]


def test_the_centre_crop_is_that_of_scaling_the_short_edge():
    image = Image.effect_noise((16, 8), 80).convert("RGB").resize((128, 64))
    expected = np.asarray(image.resize((64, 32)).crop((20, 4, 44, 28))) / 255
    pixels = Preprocessing(size=24, short_edge=32, mean=(0.5, 0.4, 0.3), std=(2, 2, 2)).pixels(image)
    np.testing.assert_allclose(pixels.permute(1, 2, 0), (expected - (0.5, 0.4, 0.3)) / 2, atol=0.005)
