"""A decoded picture at a model's input size, pixel for pixel as the model's own library makes it. No torch."""

from PIL import Image

from queuepretrain.config.preprocessing import Preprocessing

MAX_RESIZED_INPUTS = 64  # a thin strip would otherwise be enlarged to gigabytes, only to be cut


def fitted(image: Image.Image, size: tuple[int, int], preprocessing: Preprocessing) -> Image.Image:
    """`size` is the height and the width."""
    height, width = size
    resample = Image.Resampling[preprocessing.filter.upper()]
    if not preprocessing.crops:
        return image.resize((width, height), resample)
    wide, high = _before_cropping(image, size, preprocessing)
    left, top = _margin(wide - width, preprocessing), _margin(high - height, preprocessing)
    if wide * high <= MAX_RESIZED_INPUTS * width * height:
        return image.resize((wide, high), resample).crop((left, top, left + width, top + height))
    across, down = image.width / wide, image.height / high
    right, bottom = min((left + width) * across, image.width), min((top + height) * down, image.height)
    return image.resize((width, height), resample, (left * across, top * down, right, bottom))


def _before_cropping(image: Image.Image, size: tuple[int, int], preprocessing: Preprocessing) -> tuple[int, int]:
    """The width and the height."""
    high, wide = (round(side * preprocessing.zoom) for side in size)
    if not preprocessing.keeps_aspect:
        return wide, high
    return max(wide, high * image.width // image.height), max(high, wide * image.height // image.width)


def _margin(spare: int, preprocessing: Preprocessing) -> int:
    return round(spare / 2) if preprocessing.rounding == "even" else spare // 2
