"""What every loaded model has, and what it may be asked."""

from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NoReturn

import numpy as np
from torch import Tensor

from queuepretrain.config.schema import InferencePrecision
from queuepretrain.data.batching.decoding import OnError
from queuepretrain.data.images import ImageSource
from queuepretrain.errors import UserError
from queuepretrain.models.description import DualEncoderDescription
from queuepretrain.models.folder import ModelFolder
from queuepretrain.models.hardware import choose_device, choose_dtype
from queuepretrain.models.running import Inference

# A mapping is the hub's {bytes, path}. An array of four dimensions is many images.
AnyImage = ImageSource | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | Tensor | Mapping[str, Any]
Images = AnyImage | Iterable[AnyImage]


class LoadedModel:
    """What `load` returns. `task` is `retrieval` or a fine-tuning task, and a call that does not fit it is refused."""

    task: str

    def __init__(self, folder: ModelFolder, device: str = "auto", precision: InferencePrecision = "fp32") -> None:
        self.folder, self.task = folder, folder.description.task
        if precision == "int8" and type(folder.description) is not DualEncoderDescription:
            raise UserError(f"int8 is for models that match images with texts, and not for {folder.name}: use auto")
        self.device = choose_device("cpu" if (device, precision) == ("auto", "int8") else device)
        self.dtype = choose_dtype(precision, self.device)
        self.inference = Inference(self.device, self.dtype)

    def encode_images(self, images: Images, on_error: OnError | None = None) -> Tensor:
        """Unit vectors [n, D] for images or clips. An unreadable one raises, or with `on_error` gets NaN."""
        self._refuse("encode_images", "a pretraining run")

    def encode_texts(self, texts: str | Sequence[str]) -> Tensor:
        """Unit vectors [n, D]."""
        self._refuse("encode_texts", "a pretraining run")

    def caption(self, images: Images, **options: Any) -> list[str]:
        """Options: `beams` (3; 1 is greedy); or `top_k`, `top_p`, `temperature` and `seed`; `prefix`; `max_tokens`."""
        self._refuse("caption", "a run of a coca preset")

    def predict(
        self, images: Images, min_score: float | None = None, question: str | None = None
    ) -> list[dict[str, Any]]:
        """For each image: its `label`, `labels`, `objects` or `answer`, or its `mask` as an array of classes' values.

        `min_score` is by default the threshold that was best on the model's validation data.
        """
        self._refuse("predict", "a fine-tuned model; `queuepretrain.predict` also labels images zero-shot")

    def _refuse(self, call: str, needed: str) -> NoReturn:
        raise UserError(f"{self.folder.path} is a {self.task} model: `{call}` needs {needed}")
