"""Print the API reference from the code: python tools/write_api.py > docs/reference/api.md"""

import ast
import inspect
import textwrap
from collections.abc import Iterator

import queuepretrain as qp

INTRODUCTION = """# Python API

Generated from the code by `tools/write_api.py`. Every name is reached as `qp.NAME`, after `import queuepretrain as qp`.
`**settings` are [settings](settings.md), as nested dicts or dotted keys. `**reading` are the `data.*` settings that say
how to read a table, without the `data.`. A mistake in either raises `qp.UserError`.
"""
# Lightning calls a module's methods, and a user does not.
WITHOUT_METHODS = ("PairDataModule", "PretrainModule", "FinetuneModule")


def signature(node: ast.FunctionDef, source: str) -> str:
    """As the source has it, so that type aliases keep their names."""
    lines = source.splitlines()[node.lineno - 1 :]
    last = next(number for number, line in enumerate(lines) if line.endswith(":"))
    marker = "@property\n" if any("property" in ast.unparse(one) for one in node.decorator_list) else ""
    return marker + textwrap.dedent("\n".join(lines[: last + 1])).removesuffix(":")


def described(node: ast.FunctionDef, source: str) -> Iterator[str]:
    yield f"```python\n{signature(node, source)}\n```"
    if text := ast.get_docstring(node):
        yield text


def entry(name: str) -> Iterator[str]:
    source = inspect.getsource(getattr(qp, name))
    node = ast.parse(source).body[0]
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield from described(node, source)
        return
    if text := ast.get_docstring(node):
        yield text
    for member in node.body:
        if not isinstance(member, ast.FunctionDef):
            continue
        if member.name == "__init__" or (
            name not in WITHOUT_METHODS and ast.get_docstring(member) and not member.name.startswith("_")
        ):
            yield from described(member, source)


if __name__ == "__main__":
    functions = [name for name in qp.__all__ if inspect.isfunction(getattr(qp, name))]
    parts = [INTRODUCTION.strip()]
    for title, names in (("Functions", functions), ("Classes", sorted(set(qp.__all__) - set(functions)))):
        parts += [f"## {title}", *(part for name in sorted(names) for part in entry(name))]
    print(*parts, sep="\n\n")
