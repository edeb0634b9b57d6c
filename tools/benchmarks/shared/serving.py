"""A server of our own on loopback, and its memory, which is read from Linux's /proc."""

import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tools.benchmarks.shared.measure import OURS

TOKEN = "benchmark"


@contextmanager
def running_server(folder: Path) -> Iterator[tuple[httpx.Client, int]]:
    shutil.rmtree(folder, ignore_errors=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["QUEUEPRETRAIN_TOKEN"] = TOKEN
    api = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=None)
    with subprocess.Popen([*OURS, "serve", "--port", str(port), "--folder", folder]) as server, api:
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    api.get("/api/server")
                    break
                time.sleep(0.1)
            yield api, server.pid
        finally:
            server.terminate()


def peak_mb(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10
