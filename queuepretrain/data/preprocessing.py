"""A decoded picture at a model's input size, pixel for pixel as the model's own library makes it."""

from PIL import Image

from queuepretrain.config.preprocessing import Preprocessing

MAX_RESIZED_INPUTS = 64  # a thin strip would otherwise be enlarged to gigabytes, only to be cut


def fitted(image: Image.Image, size: tuple[int, int], preprocessing: Preprocessing) -> Image.Image:
    """`size` is the height and the width."""
    height, width = size
    if not preprocessing.crops:
        return _resized(image, width, height, preprocessing)
    wide, high = size_before_cropping(image.size, size, preprocessing)
    left, top = _margin(wide - width, preprocessing), _margin(high - height, preprocessing)
    if wide * high <= MAX_RESIZED_INPUTS * width * height:
        return _resized(image, wide, high, preprocessing).crop((left, top, left + width, top + height))
    across, down = image.width / wide, image.height / high
    right, bottom = min((left + width) * across, image.width), min((top + height) * down, image.height)
    resample = Image.Resampling[preprocessing.filter.upper()]
    return image.resize((width, height), resample, (left * across, top * down, right, bottom))


def _resized(image: Image.Image, width: int, height: int, preprocessing: Preprocessing) -> Image.Image:
    if preprocessing.resizer == "pillow":
        return image.resize((width, height), Image.Resampling[preprocessing.filter.upper()])
    # Pillow rounds up to a tenth of the pixels the other way, which can move a vector past a cosine of 0.9999.
    from torchvision.transforms.v2 import InterpolationMode, functional

    pixels = functional.pil_to_tensor(image)  # its channels stay last in memory, as the fast kernel wants
    resized = functional.resize(pixels, [height, width], InterpolationMode(preprocessing.filter), antialias=True)
    return Image.fromarray(resized.permute(1, 2, 0).numpy())


def size_before_cropping(
    shape: tuple[int, int], size: tuple[int, int], preprocessing: Preprocessing
) -> tuple[int, int]:
    """Takes a picture's width and height, and gives them back resized."""
    high, wide = (round(side * preprocessing.zoom) for side in size)
    if not preprocessing.keeps_aspect:
        return wide, high
    return max(wide, high * shape[0] // shape[1]), max(high, wide * shape[1] // shape[0])


def _margin(spare: int, preprocessing: Preprocessing) -> int:
    return round(spare / 2) if preprocessing.resizer == "pillow" else spare // 2
