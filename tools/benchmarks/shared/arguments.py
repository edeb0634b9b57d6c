"""The command-line arguments that several benchmarks take."""

import argparse
import os
from pathlib import Path

CORES = min(8, os.cpu_count() or 1)


def benchmark_parser(description: str | None, work: str | None = None, seeds: bool = False) -> argparse.ArgumentParser:
    """`work` is the default folder for its runs and tables."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if work:
        parser.add_argument("--work", type=lambda name: Path(name).resolve(), default=work, help=f"default: {work}")
    if seeds:
        parser.add_argument("--seeds", type=int, default=3)
    return parser


def add_scorer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scorer", type=Path, help="a script that takes TABLE NPZ and prints JSON; default: ours")
