"""The server on loopback: `submit` against a local run, memory during uploads, and `embed` under load.

    python -m tools.benchmarks server data/products
    python -m tools.benchmarks server data/products --only embed

Clients and server share the machine's cores. Memory is read from /proc, so this needs Linux.
"""

import argparse
import http.client
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

import queuepretrain as qp
from queuepretrain.process import tune_process
from tools.benchmarks.shared.arguments import benchmark_parser
from tools.benchmarks.shared.measure import print_table
from tools.benchmarks.shared.serving import peak_mb, running_server
from tools.benchmarks.shared.tracks import read_pairs

SECONDS = 4
PARTS = ("uploads", "submit", "embed")


def uploads(api: httpx.Client, pid: int) -> None:
    rows, block = [["none", "", peak_mb(pid)]], os.urandom(2**20)
    for megabytes in (100, 1000):
        upload, started = api.post("/api/uploads").json()["upload"], time.perf_counter()
        api.put(f"/api/uploads/{upload}/noise.tar", content=iter([block] * megabytes)).raise_for_status()
        rows.append([f"{megabytes} MB", f"{time.perf_counter() - started:.1f}", peak_mb(pid)])
    print_table(["upload", "seconds", "server's peak MB"], rows)


def load_test(api: httpx.Client, job: str, paths: list[str], clients: int, each: int) -> list[str]:
    """Bodies are built beforehand and sent by the standard library, so that clients take little from the server."""
    files = [("images", (Path(path).name, Path(path).read_bytes())) for path in paths]
    requests = [api.build_request("POST", "/", files=files[i : i + each]) for i in range(0, len(files), each)]
    bodies = [(request.read(), dict(request.headers)) for request in requests]

    def client(number: int) -> list[float]:
        connection, times = http.client.HTTPConnection("127.0.0.1", api.base_url.port), []
        while time.perf_counter() < started + SECONDS:
            before = time.perf_counter()
            connection.request("POST", f"/api/jobs/{job}/embed", *bodies[(number + len(times)) % len(bodies)])
            response = connection.getresponse()
            response.read()
            times.append(time.perf_counter() - before if response.status == 200 else np.nan)
        return times

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times = np.concatenate(list(pool.map(client, range(clients))))
    rate = each * np.isfinite(times).sum() / (time.perf_counter() - started)
    return [rate, *(f"{1000 * value:.0f}" for value in np.nanpercentile(times, [50, 95])), np.isnan(times).sum()]


def embedding(api: httpx.Client, val: Path, model_folder: Path) -> None:
    quick = {"train.steps": 1, "train.closed_form_pairs": 0, "data.holdout": 0}
    job = qp.submit(str(api.base_url), val, model_folder, "tiny", **quick)["job"]
    model, paths, rows = qp.load(model_folder, "cpu"), list(dict(read_pairs(val)))[:512], []
    model.encode_images(paths)
    load_test(api, job, paths, 16, 1)
    for clients, each in ((1, 1), (16, 1), (16, 8)):
        started = time.perf_counter()
        model.encode_images(paths * 2)
        local = 2 * len(paths) / (time.perf_counter() - started)
        rate, *rest = load_test(api, job, paths, clients, each)
        rows.append([clients, each, f"{rate:.0f}", f"{local:.0f}", f"{rate / local:.0%}", *rest])
    print_table(["clients", "images a call", "images/s", "in-process", "share", "median ms", "95th", "errors"], rows)


def submitting(api: httpx.Client, train: Path, val: Path, steps: int, models: Path) -> None:
    url, settings, rows = str(api.base_url), {"data.val": val, "train.steps": steps}, []
    trainers = {
        "submit": lambda out: qp.submit(url, train, out, "micro", **settings),
        "local": lambda out: qp.pretrain("micro", **settings, data={"train": train}, out=out),
    }
    for name, trainer in trainers.items():
        started = time.perf_counter()
        trainer(models / name)
        rows.append([name, f"{time.perf_counter() - started:.0f}", qp.evaluate(models / name, val)["mean_recall"]])
    print_table(["run", "seconds", "mean recall"], rows)


def measure(options: argparse.Namespace) -> None:
    models, val = options.work / "models", options.data / "val.csv"
    parts = [options.only] if options.only else PARTS
    shutil.rmtree(models, ignore_errors=True)
    with running_server(options.work / "server") as (api, pid):
        if "uploads" in parts:
            uploads(api, pid)
        if "submit" in parts:
            submitting(api, options.data / "train.csv", val, options.steps, models)
        if "embed" in parts:
            embedding(api, val, models / "tiny")


def main() -> None:
    parser = benchmark_parser(__doc__, work="runs/benchmark_server")
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=PARTS, help="one part")
    parser.add_argument("--steps", type=int, default=400)
    tune_process()
    measure(parser.parse_args())
