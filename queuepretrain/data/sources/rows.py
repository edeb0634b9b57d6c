from queuepretrain.data.layout.image_paths import resolve_images  # noqa: F401
