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
LINE_WIDTH = 116
# Lightning calls a module's methods, and a user does not.
WITHOUT_METHODS = ("PairDataModule", "PretrainModule", "FinetuneModule")


def signature(node: ast.FunctionDef, name: str) -> str:
    """As the source has it, so that type aliases keep their names."""
    if node.args.args and node.args.args[0].arg in ("self", "cls"):
        node.args.args.pop(0)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = unquoted(argument.annotation)
    result = "" if node.name == "__init__" or not node.returns else f" -> {ast.unparse(unquoted(node.returns))}"
    is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    whole = f"{name}{result}" if is_property else f"{name}({ast.unparse(node.args)}){result}"
    return textwrap.fill(whole, LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def unquoted(annotation: ast.expr | None) -> ast.expr | None:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return ast.parse(annotation.value, mode="eval").body
    return annotation


def described(node: ast.FunctionDef, name: str) -> Iterator[str]:
    yield f"```python\n{signature(node, name)}\n```"
    if text := ast.get_docstring(node):
        yield text


def entry(name: str) -> Iterator[str]:
    node = ast.parse(inspect.getsource(getattr(qp, name))).body[0]
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield from described(node, name)
        return
    if text := ast.get_docstring(node):
        yield text
    for member in node.body:
        if not isinstance(member, ast.FunctionDef):
            continue
        if member.name == "__init__":
            yield from described(member, name)
        elif name not in WITHOUT_METHODS and ast.get_docstring(member) and not member.name.startswith("_"):
            yield from described(member, f"{name}.{member.name}")


if __name__ == "__main__":
    functions = [name for name in qp.__all__ if inspect.isfunction(getattr(qp, name))]
    parts = [INTRODUCTION.strip()]
    for title, names in (("Functions", functions), ("Classes", sorted(set(qp.__all__) - set(functions)))):
        parts += [f"## {title}", *(part for name in sorted(names) for part in entry(name))]
    print(*parts, sep="\n\n")
