"""An ONNX export, run by ONNX Runtime or OpenVINO as a careful user would: no torch, and decoding beside the model."""

import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from queuepretrain.config.preprocessing import Preprocessing
from queuepretrain.data.preprocessing import fitted
from tools.benchmarks.shared.tracks import read_pairs

COMMAND = [sys.executable, "-m", "tools.benchmarks.peers.runtimes"]
PIXELS_A_BATCH, TEXTS_A_BATCH = 2**19, 64

Inputs = dict[str, np.ndarray]


def opened(graph: Path, runtime: str) -> Callable[[Inputs], np.ndarray]:
    if runtime == "openvino":
        sys.modules["openvino_telemetry"] = None  # or importing it would report this use
        import openvino

        compiled = openvino.Core().compile_model(graph, "CPU")
        return lambda inputs: compiled(inputs)[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the decoders need the cores
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def image_batches(folder: Path, paths: list[str]) -> Iterator[Inputs]:
    facts = json.loads((folder / "preprocessing.json").read_bytes())
    size, preprocessing = facts["size"], Preprocessing(**facts["preprocessing"])
    count = max(1, PIXELS_A_BATCH // (size[0] * size[1]))

    def decoded(start: int) -> Inputs:
        images = [fitted(Image.open(path).convert("RGB"), size, preprocessing) for path in paths[start : start + count]]
        return {"pixels": np.stack(images).transpose(0, 3, 1, 2).astype(np.float32, order="C")}

    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(decoded, range(0, len(paths), count), buffersize=2)


def text_batches(folder: Path, texts: list[str]) -> Iterator[Inputs]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for start in range(0, len(texts), TEXTS_A_BATCH):
        encoded = tokenizer.encode_batch(texts[start : start + TEXTS_A_BATCH])
        tokens, mask = [one.ids for one in encoded], [one.attention_mask for one in encoded]
        yield {"input_ids": np.array(tokens), "attention_mask": np.array(mask)}


def embed(runtime: str, folder: Path, table: Path, out: Path) -> None:
    """What repeats is encoded once, and texts of like length go together."""
    arrays, columns = {}, zip(*read_pairs(table), strict=True)
    for side, batches, column in zip(("image", "text"), (image_batches, text_batches), columns, strict=True):
        items, encode = (
            sorted(set(column), key=lambda item: (len(item), item)),
            opened(folder / f"{side}.onnx", runtime),
        )
        vectors = dict(zip(items, np.concatenate([encode(batch) for batch in batches(folder, items)]), strict=True))
        arrays[side] = np.stack([vectors[item] for item in column])
    np.savez(out, **arrays)


def quantise(folder: Path) -> None:
    """In place, with ONNX Runtime's own quantiser."""
    from onnxruntime.quantization import quantize_dynamic

    for graph in folder.glob("*.onnx"):
        quantize_dynamic(graph, graph, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["quantise", folder]:
            quantise(Path(folder))
        case [runtime, *paths]:
            embed(runtime, *map(Path, paths))
