import ast
import importlib
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = sorted((ROOT / "tools/benchmarks").rglob("[!_]*.py"))


@pytest.fixture
def help_of(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)

    def ask(*words):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *words, "--help"])
        with pytest.raises(SystemExit, match="0"):
            importlib.import_module("tools.benchmarks.__main__").main()
        return capsys.readouterr().out

    return ask


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_each_benchmark_imports_and_is_listed(path, help_of):
    importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    for node in ast.walk(ast.parse(path.read_bytes())):  # also the imports that wait inside functions
        if isinstance(node, ast.ImportFrom) and node.module.startswith("queuepretrain"):
            exec(ast.unparse(node), {})
    if path.parent.name not in ("peers", "shared"):
        assert f"\n  {path.stem} " in help_of()
        assert f"usage: python -m tools.benchmarks {path.stem} " in " ".join(help_of(path.stem).split())
