"""Time and peak memory of reading a large table, and a Parquet set with images in its cells.

The table's rows name real files, several captions for each. Each reading is a whole process that does what a run does
before its first step: it finds the images, fingerprints them, holds some out and digests the data. With --against,
another checkout reads the same table, in turns with this one.
"""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import print_table

HERE = Path(__file__).resolve().parents[2]
FILES_A_FOLDER, ROWS_A_GROUP, ROWS_A_FILE = 1000, 100, 5000

# It runs in either checkout, so it uses only what both have. A forked child's ru_maxrss starts at its parent's.
READ = """
import json, re, sys, time
import numpy as np
from queuepretrain.config.loader import validate
from queuepretrain.config.pretraining import PretrainConfig
from queuepretrain.data.images import open_bytes
from queuepretrain.data.splits import read_splits
from queuepretrain.process import tune_process

tune_process()
splits = read_splits(validate(PretrainConfig, {"data.train": sys.argv[1]}))
splits.digest()
if sys.argv[2] == "epoch":
    for image in np.random.default_rng(0).permutation(len(splits.train.images)):
        open_bytes(splits.train.images[image]).read()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(json.dumps({"rows": splits.samples + len(splits.val or ()), "cpu": time.process_time(), "peak": peak}))
"""


def jpeg(side: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(file, "jpeg", quality=90)
    return file.getvalue()


def variant(picture: bytes, number: int) -> bytes:
    """Another file of the same picture, with a comment and a length of its own."""
    comment = b"\xff\xfe\x00\x0a" + number.to_bytes(8)
    return picture[:2] + comment + picture[2:] + bytes(number % 251)


def write_table(folder: Path, rows: int, captions: int) -> Path:
    picture = jpeg(8)
    with (folder / "pairs.csv").open("w") as table:
        table.write("image,caption\n")
        for row in range(rows):
            number = row // captions
            path = folder / f"images/{number // FILES_A_FOLDER:04}/{number:08}.jpg"
            if row % captions == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(variant(picture, number))
            caption = f'"a red, round product, number {row}"' if row % 4 == 0 else f"a plain blue product number {row}"
            table.write(f"{path.relative_to(folder)},{caption}\n")
    return folder / "pairs.csv"


def write_parquet(folder: Path, gigabytes: float) -> Path:
    import pyarrow
    from pyarrow import parquet

    random, picture = np.random.default_rng(0), jpeg(224)
    padding = len(picture)  # random bytes after each picture's end, or the file would compress to nothing
    rows = int(gigabytes * 2**30 / (len(picture) + padding))
    (folder / "parquet").mkdir()
    for number, start in enumerate(range(0, rows, ROWS_A_FILE)):
        own = range(start, min(start + ROWS_A_FILE, rows))
        images = [{"bytes": variant(picture, row) + random.bytes(padding), "path": f"{row}.jpg"} for row in own]
        table = pyarrow.table({"image": images, "text": [f"product number {row}" for row in own]})
        parquet.write_table(table, folder / f"parquet/train-{number:05}.parquet", row_group_size=ROWS_A_GROUP)
    return folder / "parquet"


def read_in(checkout: Path, data: Path, mode: str) -> dict[str, float]:
    started = time.perf_counter()
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(checkout)!r})\n{READ}", str(data), mode]
    result = subprocess.run(command, capture_output=True, text=True, cwd=checkout, check=False)
    if result.returncode:
        raise RuntimeError(result.stderr[-3000:])
    return json.loads(result.stdout) | {"seconds": time.perf_counter() - started}


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the table; 0 leaves it out")
    parser.add_argument("--captions", type=int, default=5, help="for each image file")
    parser.add_argument("--parquet-gb", type=float, default=2, help="0 leaves it out")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version of this project")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--work", type=Path, help="where the generated data is kept meanwhile")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        cases, folder = {}, Path(scratch).resolve()
        if arguments.rows:
            table = write_table(folder, arguments.rows, arguments.captions)
            cases["CSV"] = HERE, table, "start"
            if arguments.against:
                cases[f"CSV, {arguments.against.name}"] = arguments.against.resolve(), table, "start"
        if arguments.parquet_gb:
            stored = write_parquet(folder, arguments.parquet_gb)
            name = f"Parquet, {sum(path.stat().st_size for path in stored.iterdir()) / 2**30:.2f} GB"
            cases[name] = HERE, stored, "start"
            cases[f"{name}, then every image in random order"] = HERE, stored, "epoch"
        turns = [{name: read_in(*case) for name, case in cases.items()} for _ in range(arguments.repeats)]
    digits = {"rows": 0, "seconds": 1, "cpu": 1, "peak": 0}
    print_table(
        ["Data", "Rows", "Seconds", "CPU seconds", "Peak MB"],
        [
            [name, *(f"{statistics.median(turn[name][key] for turn in turns):,.{n}f}" for key, n in digits.items())]
            for name in cases
        ],
    )


if __name__ == "__main__":
    main()
