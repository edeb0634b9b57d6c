import numpy as np
import pytest
from PIL import Image

from queuepretrain.data.batching.pixel_cache import PixelCache
from queuepretrain.data.images import ORIENTATION_TAG, load_pixels, open_image
from queuepretrain.errors import ImageError


def palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "a.png", {}, (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 0)), "a.png", {}, (255, 255, 255)),
        (Image.fromarray(np.full((8, 8), 32768, np.uint16)), "a.png", {}, (128, 128, 128)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg", {}, (255, 0, 0)),
        (palette_image(), "a.png", {}, (10, 200, 30)),
        (palette_image(), "a.gif", {"transparency": 1}, (255, 255, 255)),
    ],
)
def test_every_mode_gives_the_colour_that_a_person_sees(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    assert load_pixels(tmp_path / name, (4, 4))[:, 0, 0] == pytest.approx(colour, abs=2)


def test_exif_orientation_is_applied(tmp_path):
    stored, exif = Image.new("RGB", (64, 32), "black"), Image.Exif()
    stored.paste("white", (0, 0, 32, 32))
    exif[ORIENTATION_TAG] = 6
    stored.save(tmp_path / "a.jpg", exif=exif)
    assert open_image(tmp_path / "a.jpg").size == (32, 64)
    pixels = load_pixels(tmp_path / "a.jpg", (8, 8))
    assert pixels[:, 0].min() > 240
    assert pixels[:, -1].max() < 15


def test_a_large_jpeg_is_decoded_small(tmp_path):
    Image.new("RGB", (1600, 1200)).save(tmp_path / "a.jpg")
    assert open_image(tmp_path / "a.jpg", at_least=112).size == (200, 150)


@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_truncated_file_is_named(tmp_path, keep):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((128, 128), 50).save(path)
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(ImageError, match=r"cut\.jpg"):
        load_pixels(path, (16, 16))


def test_the_cache_keeps_to_its_budget_and_serves_the_same_pixels(tmp_path):
    paths = [tmp_path / f"{shade}.png" for shade in range(3)]
    for shade, path in enumerate(paths):
        Image.new("L", (4, 4), shade).save(path)
    cache = PixelCache(paths, (400, 400), megabytes=1)
    assert [cache[index].mean() for index in range(3)] == [0, 1, 2]
    for path in paths:
        path.unlink()
    assert [cache[index].mean() for index in range(2)] == [0, 1]
    with pytest.raises(ImageError):
        cache[2]


@pytest.mark.parametrize(
    ("dtype", "low", "high", "name"),
    [
        (np.uint16, 0, 4095, "a.png"),
        (np.uint16, 0, 65535, "a.png"),
        (np.float32, 0, 1, "a.tif"),
        (np.float32, 0, 255, "a.tif"),
        (np.int32, 0, 255, "a.tif"),
        (np.int32, -1000, 3000, "a.tif"),
    ],
)
def test_deep_pixels_span_black_to_white(tmp_path, dtype, low, high, name):
    Image.fromarray(np.linspace(low, high, 5).astype(dtype)[None]).save(tmp_path / name)
    assert np.asarray(open_image(tmp_path / name))[0, :, 0] == pytest.approx([0, 64, 128, 191, 255], abs=1)
