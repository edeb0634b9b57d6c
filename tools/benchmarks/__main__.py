"""Run a benchmark from the project's folder. Each takes --help, and docs/benchmarks.md has their results."""

import argparse
import ast
import importlib
import sys
from pathlib import Path

HOME = Path(__file__).parent
HELPERS = ("peers", "shared")
PROGRAM = "python -m tools.benchmarks"


def find_benchmarks() -> dict[str, Path]:
    """Without importing them: a timed child's peak memory starts at its parent's."""
    return {path.stem: path for path in sorted(HOME.rglob("[!_]*.py")) if path.parent.name not in HELPERS}


def module_name(path: Path) -> str:
    return ".".join(["tools.benchmarks", *path.relative_to(HOME).with_suffix("").parts])


def summary(path: Path) -> str:
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return docstring.partition("\n")[0]


def main() -> None:
    benchmarks = find_benchmarks()
    listing = "\n".join(f"  {name:16} {summary(path)}" for name, path in benchmarks.items())
    parser = argparse.ArgumentParser(
        PROGRAM,
        usage=f"{PROGRAM} NAME ...",
        description=f"{__doc__}\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=benchmarks, metavar="NAME")
    name = parser.parse_args(sys.argv[1:2]).name
    sys.argv = [f"{PROGRAM} {name}", *sys.argv[2:]]
    importlib.import_module(module_name(benchmarks[name])).main()


if __name__ == "__main__":
    main()
