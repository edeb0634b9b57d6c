"""Any picture or clip that training reads, as a JPEG that every browser shows."""

import io

from queuepretrain.data.clips import preview
from queuepretrain.data.images import ImageSource


def small_jpeg(image: ImageSource, longest_side: int) -> bytes:
    picture, file = preview(image, longest_side), io.BytesIO()
    picture.thumbnail((longest_side, longest_side))
    picture.info.clear()  # a photo's comment or colour profile can be larger than its thumbnail
    picture.save(file, "jpeg", quality=88, subsampling=0)
    return file.getvalue()
